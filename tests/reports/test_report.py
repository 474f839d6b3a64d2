import base64
import io
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import qtool
from qtool.experiments.jobs import OUTCOME, Outcome
from qtool.reports import curves, notes, plots
from qtool.reports.logs import find_groups, read_logs
from tests.helpers import QUICK, rows

NAME = "=<script>[red]=1+1 $x$"
METRICS = [NAME, '../速 "a", é', "level", "episode"]


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    out, overrides = tmp_path_factory.mktemp("lake"), {"env.id": "FrozenLake-v1"}
    return qtool.train(QUICK, out=out, overrides=overrides, quiet=True).run_dir


def copy(run, to, **replacements):
    shutil.copytree(run, to)
    text = (recipe := Path(to, "recipe.toml")).read_text(encoding="utf-8")
    for key, value in replacements.items():
        text = re.sub(f"(?m)^{key} = .*", f"{key} = {value}", text, count=1)
    recipe.write_text(text, encoding="utf-8")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_it_has_every_figure_and_a_name_stays_text_everywhere(cli, lake):
    copy(lake, NAME)
    copy(lake, "other", gamma=0.5)
    for log, prefix in {"episodes": "info.", "evaluations": "info.", "progress": ""}.items():
        for run, own in {NAME: METRICS, "other": ["level"]}.items():
            add_columns(f"{run}/{log}.csv", {prefix + name: [1, np.inf, 2] for name in own})
    result = cli("report", NAME, "other", "--format", "svg")
    assert NAME in result.stdout
    page, figures = Page(f"{NAME}/report.html"), Path(NAME, "figures")
    assert ("script" in page.tags, NAME in page.text) == (False, True)
    metrics, axes = (
        ("return", "evaluation", "loss", "epsilon", "q"),
        ("steps", "episodes", "seconds"),
    )
    names = {f"{m}-by-{a}" for m in metrics for a in axes} | {
        "seeds",
        "within-a-run",
        "values",
        "map",
        *(f"{name}-by-steps" for name in ("info", "evaluation-info", "metrics")),
    }
    assert {path.stem for path in figures.glob("*.svg")} == names
    assert len(page.sources) == len(names)
    for source in page.sources:
        picture = Image.open(
            io.BytesIO(base64.b64decode(source.removeprefix("data:image/png;base64,")))
        )
        assert np.array(picture).std() > 5
    for name in names:
        assert ElementTree.parse(figures / f"{name}.svg").getroot().tag.endswith("svg")
        assert {row["recipe"] for row in rows(figures / f"{name}.csv")} == {f"'{NAME}", "other"}
    for name in ("info", "evaluation-info"):
        drawn = {row["metric"] for row in rows(figures / f"{name}-by-steps.csv")}
        assert drawn == {f"info.{metric}" for metric in METRICS}
    drawn = {row["metric"] for row in rows(figures / "metrics-by-steps.csv")}
    assert drawn == {f"'{NAME}", '../速 "a", é', "level", "plugin_episode"}
    assert rows(figures / "differences.csv")[1] == {"recipe": "other", "agent.gamma": "0.5"}


def add_columns(path, columns):
    table = pd.read_csv(path)
    table = table.drop(columns=table.filter(like="info.").columns)
    own = {name: np.resize(cells, len(table)) for name, cells in columns.items()}
    pd.concat([table, pd.DataFrame(own)], axis=1).to_csv(path, index=False)


def own_metrics(*folders, window=2):
    groups = [replace(group, colour="red") for group in find_groups(list(map(Path, folders)))]
    return {plot.name: plot for plot in plots.own_metrics(groups, window)}


def test_a_real_runs_info_and_its_callbacks_metric_are_drawn(cli):
    Path("level.py").write_text(
        "from qtool.plugin import Callback\n"
        "class Level(Callback):\n"
        "    def metrics(self, progress):\n"
        "        return {'level': progress.steps / 100}\n"
        "    def on_evaluation(self, evaluation):\n"
        "        self.run.stop()\n"
    )
    sets = "env.id=FrozenLake-v1", "eval.best_by=min:info.prob", "callbacks.a.kind=level.py:Level"
    printed = cli("train", QUICK, "--out", "run", *(f"--set={text}" for text in sets)).stdout
    assert "Stopped by a callback after 200 steps" in printed
    assert "chosen by the lowest info.prob" in printed
    drawn = {name: plot.data for name, plot in own_metrics("run").items()}
    for name in ("info-by-steps", "evaluation-info-by-steps"):
        assert set(drawn[name]["metric"]) == {"info.prob"}
        assert drawn[name]["mean"].to_numpy() == pytest.approx(1 / 3)
    assert set(drawn["metrics-by-steps"]["metric"]) == {"level"}
    assert drawn["metrics-by-steps"]["mean"].iloc[-1] == 2


def test_an_info_number_is_averaged_over_the_runs_and_episodes_that_have_it(lake):
    for seed, columns in enumerate(
        [{"info.a": [1, np.nan, 3], "info.b": [np.nan]}, {"info.a": [5]}, {"info.c": [7]}]
    ):
        copy(lake, f"runs/{seed}", seed=seed)
        add_columns(f"runs/{seed}/episodes.csv", columns)
    data = own_metrics("runs")["info-by-steps"].data
    assert list(data["metric"].unique()) == ["info.a", "info.c"]
    a, c = (data[data["metric"] == name] for name in ("info.a", "info.c"))
    assert a["mean"].tolist()[:4] == [3, 3, 4, 3.5]
    assert (set(a["runs"]), set(c["runs"]), set(c["mean"])) == ({2}, {1}, {7})


def test_a_constant_number_is_a_flat_line_despite_rounding(lake):
    copy(lake, "run")
    add_columns("run/episodes.csv", {"info.prob": [1 / 3, 0.33333333333333337, 0.333333333333]})
    (axes,) = own_metrics("run")["info-by-steps"].figure.axes
    assert np.ptp(axes.get_ylim()) > 0.01


def test_the_csv_has_the_metrics_that_the_figure_has_no_room_for(lake, monkeypatch):
    monkeypatch.setattr(plots, "MAX_PANELS", 5)
    copy(lake, "run")
    add_columns("run/progress.csv", {f"m{number}": [number] for number in range(7)})
    plot = own_metrics("run")["metrics-by-steps"]
    assert (len(plot.figure.axes), plot.data["metric"].nunique()) == (5, 7)


def test_a_run_that_is_training_is_drawn_as_far_as_its_lines_are_whole(cli, lake):
    copy(lake, "run")
    Path("run/run.json").write_text('{"format": 1}')
    for log, lines in {"episodes": 4, "progress": 2, "evaluations": 1, "values": 1}.items():
        path = Path("run", f"{log}.csv")
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:lines]) + "40,1")
    assert cli("report", "run", "--format", "pdf").exit_code == 0
    assert "1 unfinished" in Page("run/report.html").text
    assert len(rows("run/figures/return-by-episodes.csv")) == 3
    assert Path("run/figures/seeds.pdf").read_bytes().startswith(b"%PDF")


def test_a_run_that_has_only_begun_gets_a_page(cli, lake):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format": 1}')
    shutil.copy(lake / "recipe.toml", "run")
    assert cli("report", "run").exit_code == 0
    assert "Nothing has been logged yet" in Page("run/report.html").text


def test_it_names_the_environment_and_random_play_and_keeps_the_users_files(cli, lake, monkeypatch):
    monkeypatch.setattr(plots, "_METRICS", {})  # fewer figures, to save time
    monkeypatch.setattr(plots, "median_runs", lambda *_: ())
    monkeypatch.setattr(plots, "own_metrics", lambda *_: ())
    copy(lake, "run")
    Outcome(score=123.0, steps=200).write(Path("run", OUTCOME))  # the run has 400 steps
    Path("run/figures").mkdir()
    mine = ["report.html", "figures/seeds.png", "figures/mine.png"]
    for name in mine:
        Path("run", name).write_text("mine")
    result, text = cli("report", "run"), Page("run/report.html").text
    for said in (text, result.stdout):
        assert "Environment: FrozenLake-v1. Random play scores 0." in said
    for said in (text, result.stderr):
        assert "seed 0 has changed since it was scored" in said
    assert "123" not in text
    assert "earlier-1" in result.stderr
    kept = [f"earlier-1/{mine[0]}", f"earlier-1/{mine[1]}", mine[2]]
    assert [Path("run", name).read_text() for name in kept] == ["mine"] * 3
    assert cli("report", "run", "--window", 3).exit_code == 0
    assert not Path("run/earlier-2").exists()


def test_random_play_is_a_line_in_the_figure(lake):
    (group,) = find_groups([lake])
    runs = [replace(group.runs[0], random_return=value) for value in (2, None, 4)]
    (axes,) = next(plots.learning_curves([replace(group, runs=runs, colour="red")], 2)).figure.axes
    assert [list(line.get_ydata()) for line in axes.lines if line.get_ls() == "--"] == [[3, 3]]


def test_values_are_in_the_environments_units_and_shaping_is_named(lake):
    copy(lake, "run", reward_scale=0.01, reward_clip="true")
    plain, scaled = read_logs(lake), read_logs(Path("run"))
    for log, column in {"values": "value", "map": "value", "progress": "mean_q"}.items():
        expected = 100 * getattr(plain, log)[column].dropna().to_numpy()
        assert expected.any()
        assert getattr(scaled, log)[column].dropna().to_numpy() == pytest.approx(expected)
    units = notes.units_of_values(find_groups([Path("run")]))
    assert "divided by env.reward_scale. The rewards are shaped by env.reward_clip," in units
    assert "shaped" not in notes.units_of_values(find_groups([lake]))


def test_loose_runs_are_sorted_into_recipes_and_a_damaged_one_is_left_out(lake):
    for name, changes in {
        "a": {},
        "b": {"seed": 1},
        "c": {"gamma": 0.5},
        "d/a": {},
        "e": {},
    }.items():
        copy(lake, f"runs/{name}", **changes)
    Path("runs/e/episodes.csv").write_text("step;return\n1;2\n")
    with pytest.warns(qtool.QtoolWarning, match="left out"):
        groups = find_groups([Path("runs"), Path("runs/a")])
    assert {g.name: [run.seed for run in g.runs] for g in groups} == {
        "a": [0, 1],
        "c": [0],
        "a #2": [0],
    }


def with_returns(run, returns, ending="finished"):
    places = np.arange(1.0, len(returns) + 1)
    log = pd.DataFrame(
        {"step": 10 * places, "episode": places, "seconds": places, "return": returns}
    )
    return replace(run, episodes=log, ending=ending)


@pytest.mark.parametrize(("ending", "last"), [("solved", [6, 2, 1]), ("unfinished", [3, 1, 1])])
def test_a_run_that_has_ended_keeps_its_last_value_in_the_mean(lake, ending, last):
    run = read_logs(lake)
    runs = [with_returns(run, [0, 2, 4]), with_returns(run, [8, 10], ending)]
    band = curves.across_seeds(runs, curves.RETURN, "step", window=2)
    assert band.iloc[1].tolist() == pytest.approx([20, 5, 1.8, 8.2, 2, 2])
    assert band.iloc[2][["mean", "runs", "runs_going"]].tolist() == last


def test_the_band_within_a_run_is_of_each_window(lake):
    returns = np.random.default_rng(0).normal(size=30)
    row = curves.within_a_run(with_returns(read_logs(lake), returns), window=10).iloc[19]
    expected = returns[10:20].mean(), *np.percentile(returns[10:20], [10, 90])
    assert row[["mean", "low", "high"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("folder", "message"), [(".", "There is no run in"), ("x", "is not a folder")]
)
def test_without_a_run_it_says_so(cli, folder, message):
    result = cli("report", folder)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not list(Path().iterdir())
