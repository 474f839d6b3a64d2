from pathlib import Path

import psutil
import pytest

import qtool
from qtool.training import preflight
from tests.helpers import QUICK, env, make_loop, quick_recipe


@pytest.mark.parametrize("replay", ["uniform", "prioritized", "episodes", "sweep", "lambda_cache"])
def test_the_estimate_is_what_the_replay_holds(replay):
    overrides = {"env.id": env("Composed"), "env.count": 3, "replay.kind": replay}
    made = make_loop(overrides).trainer.replay
    estimate = preflight.replay_bytes(quick_recipe(overrides), made.setup)
    assert estimate == pytest.approx(preflight._array_bytes(made.get_state()), rel=0.01)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "2000000"}, 2_000_000),
        ("0::/", {"memory.max": "3000000\n"}, 3_000_000),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "4000000"}, 4_000_000),
        ("0::/", {"memory.max": "max"}, psutil.virtual_memory().total),
    ],
)
def test_a_containers_limit_counts(tmp_path, groups, files, limit):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert preflight.memory_limit(tmp_path) == limit


def test_a_replay_past_the_limit_is_refused_with_a_capacity_that_fits(monkeypatch):
    monkeypatch.setattr(preflight, "memory_limit", lambda: 2 * 10**9)
    with pytest.raises(qtool.InputError, match=r"needs 3\.1 GB .* 2\.0 GB .* to 26_000_000"):
        qtool.train(QUICK, overrides={"replay.capacity": 10**8})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.random_shift=2", "train.random_shift shifts images"),
        ("train.random_stretch=2", "train.random_stretch stretches images"),
        ("env.action_cost=[1, 2, 3]", "has 3 numbers, and there are 2 actions"),
        ("network.kind=nature_cnn", "is for images"),
        ("eval.env.id=MountainCar-v0", "eval.env has"),
        ("train.init_from=none.keras", "There is no checkpoint"),
        ("replay.capacity=1_000_000_000_000", "of memory"),
    ],
)
def test_every_command_refuses_the_same_mistakes_before_it_writes_anything(cli, setting, message):
    search = "--trials", 1, "--set", "tune.agent.gamma=[0.5, 0.9]"
    for words in (
        ("check",),
        ("train", "--out", "out"),
        ("experiment", "--seeds", 1, "--out", "out"),
        ("tune", *search, "--out", "out"),
    ):
        result = cli(words[0], QUICK, *words[1:], "--set", setting)
        assert (result.exit_code, message in result.output) == (2, True), words
    assert not Path("out").exists()
