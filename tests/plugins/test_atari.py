"""The real emulator."""

import json
from contextlib import closing
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import qtool
from qtool.acting.environments import make_environment
from qtool.plugin import EnvironmentSetup
from qtool.recipe.reader import read_recipe
from qtool.training.preflight import replay_bytes, reset_and_describe
from qtool_plugins.environments import atari
from tests.helpers import QUICK, outcome, rows

BREAKOUT = {
    "env": {"kind": "atari", "id": "Breakout", "size": 16, "history": 2, "count": 2},
    "env.life_loss": True,
    "exploration": {"kind": "constant", "epsilon": 0.5},
    "network": {"kind": "linear", "center_pictures": True},
    "train": {"steps": 800, "updates": 1, "overlap": True},
    "eval": {"episodes": 2, "baseline": False, "env": {"max_episode_steps": 20}},
}


def games(game="Breakout", seeds=(1,), mode=None, **options):
    setup = EnvironmentSetup(count=len(seeds), render_mode=mode)
    environment = atari.Atari(atari.Atari.Options(id=game, **options), setup)
    environment.reset(seeds)
    return environment


def play(environment, steps, seed=0, copies=None):
    rng, played = np.random.default_rng(seed), []
    copies = np.arange(environment.setup.count) if copies is None else np.array(copies)
    for _ in range(steps):
        environment.observe(copies)
        played.append(environment.step(rng.integers(4, size=environment.setup.count)[copies]))
    return played


def pictures(played, row=0):
    return np.array([steps.next_observations.frames["observation"][row] for steps in played])


def column(played, name):
    return np.array([getattr(steps, name)[0] for steps in played])


def test_a_game_is_the_one_that_gymnasium_plays_from_the_same_actions():
    import ale_py  # noqa: F401
    import gymnasium

    plain = {"sticky_actions": 0, "max_noops": 0, "fire": False, "max_pool": False}
    played = play(games("SpaceInvaders", size=[160, 210], grey=False, **plain), 150)
    reference = gymnasium.make("ALE/SpaceInvaders-v5", repeat_action_probability=0)
    reference.reset(seed=0)
    frames, rewards = zip(*[reference.step(s.actions[0])[:2] for s in played], strict=True)
    assert column(played, "rewards").tolist() == list(rewards)
    assert max(rewards) > 1
    np.testing.assert_array_equal(pictures(played), frames)


def test_max_pooling_takes_the_brighter_of_the_last_two_frames():
    plain = {"sticky_actions": 0, "max_noops": 0, "fire": False, "size": [160, 210]}
    single, pooled = (games("Asteroids", frame_skip=n, **plain) for n in (1, 4))
    frames = []
    for environment in [single] * 8 + [pooled] * 2:
        environment.observe(np.arange(1))
        frames += [*pictures([environment.step(np.zeros(1, int))])]
    assert (frames[6] != frames[7]).any()
    np.testing.assert_array_equal(frames[-1], np.maximum(frames[6], frames[7]))


def test_a_crop_shows_just_those_rows():
    whole = pictures(play(games("Pong", size=[160, 210]), 20))
    cropped = pictures(play(games("Pong", size=160, crop_rows=[34, 194]), 20))
    np.testing.assert_array_equal(cropped, whole[:, 34:194])


@pytest.mark.parametrize("life_loss", [True, False])
def test_a_lost_life_is_terminal_for_learning_and_the_game_goes_on(life_loss):
    played = play(games(life_loss=life_loss), 400)
    end = np.flatnonzero(column(played, "episode_over"))[0]
    assert column(played, "terminal")[: end + 1].sum() == (5 if life_loss else 1)
    assert np.flatnonzero(column(played, "first"))[:2].tolist() == [0, end + 1]


@pytest.mark.parametrize("fire", [True, False])
def test_fire_starts_every_life_of_an_agent_that_does_nothing(fire):
    environment = games(fire=fire, max_episode_steps=400)
    while True:
        environment.observe(np.arange(1))
        if (steps := environment.step(np.zeros(1, int))).episode_over[0]:
            break
    assert steps.terminal[0] == fire


def test_a_time_limit_is_no_end_and_gives_the_true_last_frame():
    cut, uncut = (play(games("Pong", max_episode_steps=n), 31) for n in (30, False))
    assert (cut[29].episode_over[0], cut[29].terminal[0], cut[30].first[0]) == (True, False, True)
    np.testing.assert_array_equal(pictures(cut)[:30], pictures(uncut)[:30])


@pytest.mark.parametrize(
    ("chance", "differs"), [({}, False), ({"max_noops": 30}, True), ({"sticky_actions": 0.5}, True)]
)
def test_only_no_ops_and_sticky_actions_make_seeds_differ(chance, differs):
    environment = games("Pong", **{"max_noops": 0, "sticky_actions": 0} | chance)
    first = pictures(play(environment, 30))
    environment.reset([2])
    assert (first != pictures(play(environment, 30))).any() == differs
    environment.reset([1])
    np.testing.assert_array_equal(first, pictures(play(environment, 30)))


def test_a_copy_plays_the_same_beside_idle_ones_and_on_any_threads():
    together = play(games(seeds=(3, 4), threads=1), 250)
    alone = play(games(seeds=(9, 4), threads=2), 250, copies=[1])
    np.testing.assert_array_equal(pictures(together, row=1), pictures(alone))


@pytest.mark.filterwarnings("error")
def test_the_state_brings_back_games_of_any_age_and_stays_short():
    original, restored = (games(seeds=seeds, steps_per_seed=300) for seeds in [(1, 2, 3), (0,) * 3])
    for steps in (0, 250, 450):
        play(original, steps)
        restored.set_state(state := original.get_state())
        np.testing.assert_array_equal(*(pictures(play(e, 40), ...) for e in (original, restored)))
    lengths = [len(actions) for actions in state["actions"]]
    assert len(set(lengths)) == 3
    assert max(lengths) < 780


def test_games_that_do_not_come_back_begin_anew_with_a_warning():
    play(original := games(), 30)
    with pytest.warns(qtool.QtoolWarning, match="same version of ale-py"):
        (other := games("Pong")).set_state(original.get_state())
    assert other.observe(np.arange(1)).first[0]


def test_the_screen_shows_the_game_that_the_first_copy_plays():
    with closing(games(seeds=(1, 2), mode="rgb_array", size=[160, 210], grey=False)) as shown:
        for seed in range(8):
            np.testing.assert_array_equal(
                pictures(play(shown, 50, seed))[-1], shown.render()[::2, ::2]
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "cadence", "updates"),
    [
        ("atari-nature", {}, 64),
        ("atari-lambda", {"every_steps": 100, "updates": 4}, 8),
        ("pong", {}, 14),
        ("pong-gpu", {"batch_size": 8}, 4),
        ("pong-lambda", {"every_steps": 128, "updates": 4}, 8),
        ("atari-btr", {"batch_size": 2}, 3),
    ],
)
def test_the_shipped_recipes_learn_past_a_short_warm_up(recipe, cadence, updates, monkeypatch):
    if keras.backend.backend() == "jax":
        monkeypatch.setattr("qtool.learner.backends.jax_driver.room_for_frames", lambda _: 10**9)
    short = {"train": {"steps": 384, "warmup_steps": 128, **cadence}, "eval.every_steps": 0}
    short |= {"replay.capacity": 1000, "backend": keras.backend.backend()}
    assert qtool.train(recipe, overrides=short, quiet=True).updates == updates


def test_a_million_steps_with_their_history_take_under_seven_and_a_half_gigabytes():
    recipe = read_recipe("atari-nature")
    assert (recipe.replay.core.capacity, recipe.env.core.history) == (10**6, 4)
    assert (
        7e9 < replay_bytes(recipe, reset_and_describe(recipe, make_environment(recipe.env))) < 7.5e9
    )


@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
def test_a_run_reports_whole_games_resumes_exactly_and_is_filmed(cli, monkeypatch):
    whole = qtool.train(
        QUICK, out="whole", overrides=BREAKOUT | {"eval.every_steps": 400}, quiet=True
    )
    half = {"train.steps": 400, "eval.every_steps": 400, "train.report_every_steps": 8}
    qtool.train(QUICK, out="run", overrides=BREAKOUT | half, quiet=True)
    qtool.resume("run", overrides={"train.steps": 800}, quiet=True)
    assert outcome("run") == outcome("whole")
    assert min(int(row["length"]) for row in rows("run/episodes.csv")) > 100
    assert int(rows("run/progress.csv")[-1]["failures"]) > 3 * whole.episodes

    plain = cli("eval", "run", "--episodes", 3, "--json").stdout
    assert json.loads(plain)["lengths"] == [20] * 3
    assert cli("eval", "run", "--video", "game.gif", "--json").stdout == plain
    with Image.open(Path("game.gif")) as video:
        assert (video.size, video.n_frames) == ((320, 420), 63)
    for name in ("SDL_VIDEODRIVER", "WAYLAND_DISPLAY"):
        monkeypatch.setenv(name, "dummy")
    watched = cli("eval", "run", "--render", "--episodes", 1, "--json")
    assert json.loads(watched.stdout)["lengths"] == [20]


@pytest.mark.parametrize(
    "name", ["ms_pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4", "Ms. Pac-Man"]
)
def test_a_game_goes_by_any_of_its_names(name):
    assert games(name).spaces.actions.count == 9


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("env.id=Brekout", "Did you mean `Breakout`?"),
        ("env.id=Warlords", "for one player"),
        ("env.size=[84, 30]", "84 wide and 30 high, and network.convolutions need at least 36"),
        ("env.size=4", 'Set network.kind = "mlp", or give it a larger image'),
        ("network.convolve=false", "Set network.convolve = true"),
        ("env.crop_rows=[194, 34]", "[top, bottom]"),
        ("network.convolutions=[32, 8, 4]", "[filters, kernel, stride]"),
    ],
)
@pytest.mark.parametrize("command", ["train", "check"])
def test_bad_input_names_the_cause_and_the_fix(cli, command, setting, words, monkeypatch):
    monkeypatch.setattr("qtool.advice.probe.MOST_STEPS", 5)
    few_emulators = "--set", "eval.every_steps=0", "--set", "eval.env.count=1"
    result = cli(command, "atari-nature", "--set", setting, *few_emulators)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr
    assert not Path("runs").exists()
