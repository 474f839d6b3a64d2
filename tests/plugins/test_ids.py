"""Finding the package that registers an id."""

import sys
from pathlib import Path

import gymnasium
import pytest

from qtool import InputError
from qtool.acting.environments import make_environment
from tests.helpers import python, quick_recipe

ENTRY = 'entry_point="gymnasium.envs.toy_text:FrozenLakeEnv", max_episode_steps=7'
OLD_GYM = """
import types
registry = {}
def register(id, entry_point, max_episode_steps):
    registry[id] = types.SimpleNamespace(
        entry_point=entry_point, max_episode_steps=max_episode_steps,
        reward_threshold=None, kwargs={}
    )
"""
COIN = """
import gymnasium
from gym.envs.registration import register

class Coin:
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self): return 0
    def step(self, action): return 0, float(action), False, {}

register(id="Coin-v0", entry_point="coin:Coin", max_episode_steps=5)
"""


def make(env_id):
    return make_environment(quick_recipe({"env.id": env_id}).env)


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Lay out an installed package, given the source of each of its files."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    registered, imported = set(gymnasium.registry), set(sys.modules)

    def package(name, files, requires="gymnasium>=1"):
        (info := site / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\nRequires-Dist: {requires}\n")
        (info / "top_level.txt").write_text(name)
        for file, source in ({"__init__.py": ""} | files).items():
            (path := site / name / file).parent.mkdir(exist_ok=True, parents=True)
            path.write_text(source)

    yield package
    for env_id in set(gymnasium.registry) - registered:
        del gymnasium.registry[env_id]
    for name in set(sys.modules) - imported:
        if str(site) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def registering(expression):
    return f"import gymnasium\ngymnasium.register({expression}, {ENTRY})"


@pytest.mark.parametrize(
    ("name", "files", "requires"),
    [
        ("ponds", {"__init__.py": registering("'Puddle-v0'")}, "numpy"),
        ("ponds", {"worlds.py": registering('"Puddle-v0"')}, "gymnasium"),
        ("gym_puddle", {"__init__.py": registering("'Pud' + 'dle-v0'")}, "numpy"),
    ],
)
def test_only_the_package_that_registers_it_is_imported(package, name, files, requires):
    package("bystander", {"__init__.py": "DEFAULT = 'Puddle-v0'; raise SystemExit"})
    package(name, files, requires)
    assert make("Puddle-v0").max_episode_steps == 7


def test_a_package_that_fails_to_import_is_named(package):
    package("ponds", {"__init__.py": "import absent\n" + registering("'Puddle-v0'")})
    with pytest.raises(InputError, match=r"module `ponds`.*'absent'"):
        make("Puddle-v0")


def test_a_file_nearby_is_not_run_and_the_message_gives_the_id_to_write(package):
    package("gym", {"envs/__init__.py": "", "envs/registration.py": OLD_GYM})
    Path("coin.py").write_text(COIN)
    with pytest.raises(InputError, match=r"write `coin.py:Coin-v0`"):
        make("Coin-v0")
    assert make("coin.py:Coin-v0").max_episode_steps == 5, "it is in the old Gym's registry"


def test_a_well_known_package_that_is_missing_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "minigrid", None)
    with pytest.raises(InputError, match="pip install minigrid"):
        make("MiniGrid-Empty-5x5-v0")


@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", "SpaceInvaders-v4"])
def test_the_older_atari_ids(env_id):
    script = (
        "from qtool_plugins.environments.gymnasium_ids import find_spec;"
        f"print(find_spec({env_id!r}).entry_point)"
    )
    assert python("-c", script).stdout.startswith("ale_py")  # a new process, without ale_py
