"""Dodge, on real X servers."""

import json
import shutil
import sys
import time
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
import pytest

import qtool
from qtool.runs.state_store import StateStore
from tests.helpers import rows
from tests.screen.kit import LOG, all_end, dodge, family, logged, named, needs_xvfb, opened, playing

pytestmark = needs_xvfb


def test_rewards_endings_and_scores_agree_with_the_games_own(write_recipe):
    rewards = {"reward": {"score": 10, "step": 0.001}, "learning_reward": {"end": -1}}
    scores, total, length = [], 0, 0
    with opened(write_recipe(dodge(**rewards))) as environment:
        for steps, row in playing(environment):
            assert steps.first[row] == (length == 0)
            assert steps.learning_rewards[row] == -int(steps.terminal[row])
            total, length = total + steps.rewards[row], length + 1
            if steps.terminal[row]:
                scores.append(steps.infos[row]["score"])
                assert total == pytest.approx(10 * scores[-1] + 0.001 * (length - 1))
                total = length = 0
                if len(scores) == 4:
                    break
    assert logged("over") == [f"over {score}" for score in scores]


def test_taps_holds_chords_and_clicks_reach_the_game(write_recipe):
    actions = ["nothing", "a", "hold b", "hold shift+b", "right click 40 12"]
    choices = iter([1, 1, 2, 2, 3, 0, 4, 2, 2, 2])
    with opened(write_recipe(dodge("--endless", actions=actions, max_episode_steps=8))) as game:
        with pytest.warns(qtool.QtoolWarning, match="not been seen to end in 8 steps"):
            steps, row = list(islice(playing(game, choices.__next__), 8))[-1]
        assert (steps.episode_over[row], steps.terminal[row]) == (True, False)
    assert [line for line in logged("down", "up", "click") if "return" not in line][:10] == [
        *["down a", "up a"] * 2,
        *["down b", "down left shift", "up left shift", "up b"],
        *["click 3 40 12", "down b"],
    ]


@pytest.mark.parametrize("factored", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_keys_and_mouse_are_parts_of_one_action(write_recipe, factored):
    actions = [["nothing", "hold a"], ["click grid 3 2", "click"], ["nothing", "move by -50 500"]]
    chosen = [[1, 4, 0], [1, 6, 1], [0, 6, 1]]
    given = chosen if factored else [14 * key + 2 * click + move for key, click, move in chosen]
    tables = dodge("--endless", actions=actions, factored=factored, crop=[0, 40, 180, 200])
    with opened(write_recipe(tables)) as game:
        taken = islice(playing(game, iter(given).__next__), 3)
        assert [steps.actions[row].tolist() for steps, row in taken] == given
    assert [line for line in logged("down", "up", "click") if "return" not in line] == [
        *["down a", "click 1 90 190", "click 1 40 238", "up a", "click 1 1 238"]
    ]


def games_of(environment, count):
    """The length of each game, and its last step."""
    games, length = [], 0
    for steps, row in playing(environment):
        length = 1 if steps.first[row] else length + 1
        if steps.episode_over[row]:
            games.append((length, bool(steps.terminal[row]), steps.infos[row]["score"]))
            if len(games) == count:
                return games
    raise AssertionError


@pytest.mark.parametrize(
    ("then", "ending"),
    [("exit", "exit"), ("blink", "still"), pytest.param("freeze", "still", marks=pytest.mark.slow)],
)
def test_a_game_that_stops_ends_at_once_and_is_launched_again(write_recipe, then, ending):
    ocr = {"score": {"region": [4, 4, 80, 22], "start": 0}} if then == "exit" else {}
    changes = {"game_over": ending, "restart": None, "display_size": None, **ocr}
    with opened(write_recipe(dodge("--lasts", "1.5", "--then", then, **changes))) as environment:
        games = games_of(environment, 2)
        assert environment.metrics(None)["game_crashes"] == 0
    assert [f"over {score}" for _, _, score in games] == logged("over")
    # 1.5 seconds are 23 steps. Playing on at the stopped game would add 10 or more.
    assert all(is_terminal and length < 29 for length, is_terminal, _ in games), games


def test_a_game_of_fixed_length_is_truncated_and_restarted(write_recipe):
    tables = dodge("--endless", game_over=0.8, start="enter", restart=["r"])
    with opened(write_recipe(tables)) as environment:
        games = games_of(environment, 2)
    assert all(not is_terminal and 6 < length <= 12 for length, is_terminal, _ in games), games
    assert logged("down").count("down r") == 1


def test_a_game_that_is_killed_has_not_ended(write_recipe):
    with opened(write_recipe(dodge("--endless", "--then", "exit", game_over="exit"))) as game:
        next(play := playing(game))
        named("dodge.py", family())[0].kill()
        with pytest.warns(qtool.QtoolWarning, match="launched again"):
            assert next(s for s, row in play if s.first[row] or s.terminal[row]).first[0]


def test_a_crashed_copy_is_launched_again_while_the_other_plays_on(write_recipe):
    with opened(write_recipe(dodge("--endless", count=2))) as environment:
        play, seen = playing(environment), set()
        while len(seen) < 2:
            steps, row = next(play)
            seen.add(steps.copies[row])
        named("dodge.py", family())[0].kill()
        copies = []
        with pytest.warns(qtool.QtoolWarning, match="launched again"):  # noqa: PT031
            for steps, row in play:
                copies.append(steps.copies[row])
                if steps.first[row] and len(copies) > 1:
                    break
        assert copies[-4:-1] == [1 - copies[-1]] * 3
        assert environment.metrics(None)["game_crashes"] == 1
        children = family()
        assert len(named("Xvfb", children)) == 2
    all_end(children)


def test_a_game_that_hangs_after_a_relaunch_is_launched_again(write_recipe):
    recipe = write_recipe(
        dodge("--endless", game_over=None, start=["enter"], stuck_seconds=1, max_episode_steps=30)
    )
    with opened(recipe) as environment:
        play = playing(environment)
        next(steps for steps, row in play if steps.episode_over[row])
        next(play)
        max(named("dodge.py", family()), key=psutil.Process.create_time).suspend()
        with pytest.warns(qtool.QtoolWarning, match="has not changed.*launched again"):
            next(steps for steps, row in play if steps.first[row])


def test_late_steps_are_counted_and_warned_of(write_recipe):
    def slowly():
        time.sleep(0.12)
        return 0

    with (
        pytest.warns(qtool.QtoolWarning, match="100.0% of the steps were late"),
        opened(write_recipe(dodge("--endless"))) as environment,
    ):
        list(islice(playing(environment, slowly), 12))
    assert environment.metrics(None)["game_rate"] < 1 / 0.12


def test_a_game_that_does_not_play_is_reported(write_recipe):
    """The games start together, because each spends most of its time waiting."""
    cases = {
        "It said: No disk": {"launch": [sys.executable, "-c", "exit('No disk')"]},
        "has not changed in 0.5 seconds": {"game_over": None, "stuck_seconds": 0.5},
        "does not restart": {"restart": ["space"]},
        "The game's window reaches": {
            "window": True,
            "display_size": [100, 100],
            "score": None,
            "reward": None,
        },
    }
    with ExitStack() as stack:
        games = [stack.enter_context(opened(write_recipe(dodge(**c)))) for c in cases.values()]
        for environment in games:
            environment.observe(np.arange(1))
        for environment, message in zip(games, cases, strict=True):
            with pytest.raises((qtool.RunError, qtool.InputError), match=message):
                list(playing(environment))


def test_a_run_trains_resumes_and_is_evaluated_from_the_checkpoint_alone(cli, write_recipe):
    recipe = write_recipe(dodge(count=2, history=2))
    assert "Nothing wrong" in cli("check", recipe).stdout
    assert not LOG.exists()
    sets = ["--set", "train.steps=80", "--set", "train.random_shift=0.5"]
    run = json.loads(cli("train", recipe, *sets, "--out", "run", "--json").stdout)
    report = rows("run/progress.csv")[-1]
    # The last report may come before the updates that are still waiting.
    skipped = StateStore(Path("run/state")).outline()["session"]["trainer"]["skipped_updates"]
    assert run["updates"] + skipped == (run["steps"] - 10) // 4
    assert 5 < float(report["game_rate"]) < 15.5
    assert [row["step"] for row in rows("run/evaluations.csv")] == [str(run["steps"])]

    Path("digits.png").unlink()
    resumed = cli("resume", "run", "--set", "train.steps=120", "--json")
    assert "new games begin" in resumed.stderr
    assert json.loads(resumed.stdout)["best_step"] == json.loads(resumed.stdout)["steps"] >= 120

    shutil.move("run/best.keras", "agent.keras")
    LOG.unlink()
    for flags, message in [
        ([], "press keys"),
        (["--set", "env.launch.folder=.", "--set", "env.visible=true"], "would start `"),
        (["--set", "env.launch=false"], "would press keys"),
        (["--trust", "--render"], "There is no display"),
    ]:
        refused = cli("eval", "agent.keras", *flags)
        assert (refused.exit_code, LOG.exists()) == (2, False)
        assert message in " ".join(refused.stderr.split())
    score = json.loads(cli("eval", "agent.keras", "--trust", "--episodes", 3, "--json").stdout)
    assert sorted(score["returns"]) == sorted(int(line.split()[1]) for line in logged("over"))
    assert score["info"] == {"score": pytest.approx(np.mean(score["returns"]))}


def test_a_game_that_is_slow_to_start_is_not_started_twice(write_recipe):
    with opened(write_recipe(dodge("--endless", "--delay", "0.5", start="enter"))) as environment:
        list(islice(playing(environment), 2))
    assert logged("down") == ["down return"]
