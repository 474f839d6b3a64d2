"""values.csv, map.csv and TensorBoard's event files."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qtool
from tests.helpers import QUICK, env, outcome, rows


def test_each_evaluation_logs_the_best_legal_value_along_one_episode():
    run = qtool.train(QUICK, overrides={"env.id": env("Masked"), "env.count": 2}, quiet=True)
    logged, agent = rows(run.run_dir / "values.csv"), qtool.load(run.run_dir / "last.keras")
    assert [(row["step"], row["time"]) for row in logged] == [
        (s, t) for s in ("200", "400") for t in "01"
    ]
    expected = [agent.q_values(0)[1], agent.q_values(1)[2]]
    assert [float(row["value"]) for row in logged[2:]] == pytest.approx(expected, abs=1e-4)
    assert not (run.run_dir / "map.csv").exists()


@pytest.mark.parametrize(
    ("world", "cells", "state_of"),
    [
        (
            {"id": "CliffWalking-v1", "max_episode_steps": 9},
            48,
            lambda c: 12 * int(c["row"]) + int(c["column"]),
        ),
        ({"id": "MountainCar-v0", "history": 2}, 48 * 48, lambda c: [float(c["x"]), float(c["y"])]),
    ],
)
def test_the_map_is_that_of_the_best_checkpoint(world, cells, state_of):
    run = qtool.train(QUICK, overrides={"env": world}, quiet=True)
    logged, agent = rows(run.run_dir / "map.csv"), qtool.load(run.run_dir)
    assert len(logged) == cells
    for cell in logged[::7]:
        q_values = agent.q_values(state_of(cell))
        found = float(cell["value"]), q_values[int(cell["action"])]
        assert found == pytest.approx([q_values.max()] * 2, abs=1e-3)


def test_tensorboard_has_every_metric_once_after_a_resume_and_changes_nothing(cli):
    fixed = {
        "exploration.kind": "constant",
        "eval.every_steps": 100,
        "train.report_every_steps": 50,
    }
    sets = [f"--set={key}={value}" for key, value in (fixed | {"train.steps": 200}).items()]
    assert cli("train", QUICK, "--tensorboard", "--out", "run", *sets).exit_code == 0
    qtool.resume("run", overrides={"train.steps": 400}, quiet=True)
    assert outcome("run") == outcome(qtool.train(QUICK, overrides=fixed, quiet=True).run_dir)

    events = EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()
    for group, log in (
        ("progress", "progress"),
        ("episode", "episodes"),
        ("evaluation", "evaluations"),
    ):
        table = rows(f"run/{log}.csv")
        for name in table[0].keys() - {"step", "purpose"}:
            if name == "success_rate":  # CartPole defines no success
                continue
            written = [(event.step, event.value) for event in events.Scalars(f"{group}/{name}")]
            expected = [(int(row["step"]), float(row[name])) for row in table if row[name]]
            np.testing.assert_allclose(written, expected, rtol=1e-5)
    sizes = [
        events.Histograms(tag)[-1].histogram_value.num
        for tag in sorted(events.Tags()["histograms"])
    ]
    assert sizes == [4 * 64, 64, 64 * 64, 64, 64 * 2, 2]
