import json
import sys
from pathlib import Path
from unittest import SkipTest

import pytest

import qtool
from qtool.conformance import kit, packages
from qtool.testing import checks
from tests.helpers import OWN_PARTS, QUICK, rows
from tests.screen.kit import needs_a_browser

BROKEN = Path(__file__).with_name("broken.py")
SLOW = pytest.mark.slow
FAULTS = [
    ("NeedsAnOption", "exploration options", "Set its `examples`"),
    ("DoublesAnOption", "exploration options", "take its own result"),
    ("ListsAMetric", "exploration shapes", "plain numbers"),
    ("TakesAMetricsName", "exploration shapes", "Rename it"),
    ("NeedsToActFirst", "exploration shapes", "in the warm-up"),
    ("ActsForAllCopies", "exploration shapes", r"of shape \(2,\)"),
    ("GivesOneBonus", "exploration shapes", "The bonus"),
    ("ExploresIllegally", "exploration masks", "Pass `view.observations.masks`"),
    ("ExploresUnseeded", "exploration seeding", "self.setup.rng"),
    ("ForgetsItsCount", "exploration resume", "`get_state`"),
    ("SavesASet", "exploration resume", "Give only dicts"),
    ("TakesTheWorst", "exploration known_value", "0% of the time"),
    ("HasNoUpdateAxis", "replay shapes", r"of shape \(5, 16\)"),
    ("PromisesTargets", "replay shapes", "change `gives`"),
    ("ValuesIllegalActions", "replay masks", r"worth 0\.50(.|\n)*ring\.masks"),
    ("DrawsUnseeded", "replay seeding", "self.setup.rng"),
    ("ForgetsItsRing", "replay resume", r"with that of `super\(\)`"),
    ("EndsAtATimeLimit", "replay known_value", r"time limit, is worth 2 .* as 1\.[23]"),
    ("GoesOnPastTheEnd", "replay known_value", "ring.terminal"),
    ("GivesAnotherDtype", "env shapes", "array of int32"),
    ("ReusesItsArray", "env episodes", "Give copies"),
    ("NeverBegins", "env episodes", "mark its first step"),
    ("AllowsNothing", "env masks", "an action that waits"),
    ("IgnoresItsSeeds", "env seeding", "from its seed"),
    ("SeedsOnlyOnce", "env seeding", "A second `reset`"),
    ("ForgetsItsGenerators", "env resume", "`set_state`"),
    ("StartsTooEarly", "env real_time", "before `observe`"),
    ("LeavesItsGame", "env real_time", "still running"),
    ("WaitsForItsGame", "env real_time", "Return within a second"),
    ("ForgetsAtClose", "env real_time", "TypeError"),
    ("NeverBeginsInRealTime", "env episodes", "mark its first step"),
    ("HasOneOutputPerAction", "network shapes", "actions × per_action"),
    ("MixesItsBatch", "network shapes", "no batch axis"),
    ("StartsUnseeded", "network seeding", "self.setup.rng"),
    ("NetworkWithUnsavedState", "network resume", "`get_state`"),
    ("LosesAnArgument", "network checkpoint", "`get_config`"),
    ("SeesNothing", "network known_value", "stuck at 0"),
    ("AveragesItsLoss", "agent shapes", "one number per sample"),
    ("HidesALayer", "agent shapes", "`extra_layers`"),
    ("BootstrapsIllegally", "agent masks", "batch.successors.masks"),
    ("HeadStartsUnseeded", "agent seeding", "self.setup.rng"),
    ("AgentWithUnsavedState", "agent resume", "`get_state`"),
    ("HeadLosesAnArgument", "agent checkpoint", "`get_config`"),
    ("DiscountsByItself", "agent known_value", "`batch.discounts`, which is 0"),
    ("MisspellsAnEvent", "callbacks events", "Did you mean `on_episode`"),
    ("ForgetsItsEpisodes", "callbacks resume", "in `self.episodes`"),
    ("ResetsAtEachStart", "callbacks resume", "progress.csv"),
    ("NeedsAnotherEnvironment", "callbacks resume", "uses CartPole, unless you set `examples"),
]
SOUND = """
    from qtool.plugin import hookimpl
    from qtool.scaffold.templates.exploration import MyExploration
    QTOOL_API = 1
    @hookimpl
    def qtool_exploration():
        return {"mine": MyExploration}
"""
PACKAGE_FAULTS = [
    (SOUND.replace("@hookimpl", ""), [], "loading", "marked with @hookimpl"),
    (SOUND.replace("= 1", "= 99"), [], "loading", "needs plugin API 99"),
    (SOUND.replace("QTOOL_API = 1", ""), [], "api_version", "Write QTOOL_API = 2"),
    (SOUND, ["QTool[all]>=0.1"], "requirements", "Take qtool out"),
    (SOUND + "    import keras", [], "light_import", "inside the methods"),
]


def speed(label, *values):
    """What is trained with Keras takes seconds, and an agent's checks are those of a network."""
    table, check = label.split()
    return pytest.param(*values, marks=SLOW if table == "agent" and check != "shapes" else ())


@pytest.mark.parametrize(("name", "label", "fix"), [speed(fault[1], *fault) for fault in FAULTS])
def test_a_fault_fails_its_check_with_the_fix(name, label, fix):
    (check,) = [
        c for c in checks(f"{BROKEN}:{name}") if f"{c.subject.split()[0]} {c.name}" == label
    ]
    with pytest.raises(AssertionError, match=fix):
        check.run()


@pytest.mark.parametrize(("source", "requires", "name", "fix"), PACKAGE_FAULTS)
def test_a_packages_fault_fails_its_check_with_the_fix(install, source, requires, name, fix):
    install("stranger", source, requires)
    with pytest.raises(AssertionError, match=fix):
        next(check for check in checks("stranger") if check.name == name).run()


def test_every_check_has_a_broken_plugin_that_fails_it():
    every = {
        f"{table} {test.__name__.removeprefix(f'{table}_')}"
        for table, own in kit._CHECKS.items()
        for test in own
    }
    assert "replay shapes" in every
    assert every <= {label for _, label, _ in FAULTS}
    assert {test.__name__ for test in packages.CHECKS} == {fault[2] for fault in PACKAGE_FAULTS}


def test_a_callback_may_keep_times_and_paths_outside_its_state():
    next(c for c in checks(f"{BROKEN}:KeepsATime") if c.name == "resume").run()


def test_an_installed_plugin_must_have_help(install):
    bare = "class Bare(MyExploration):\n        pass\n    QTOOL_API"
    install("stranger", SOUND.replace("QTOOL_API", bare).replace(": MyExploration}", ": Bare}"))
    with pytest.raises(AssertionError, match="no docstring"):
        checks("stranger:mine")[0].run()


PARTICULAR = """
from qtool.plugin import InputError
from qtool.scaffold.templates import exploration, replay

class Tabular(exploration.MyExploration):
    def __init__(self, options, setup):
        if not setup.spaces.leaves[0].categorical:
            raise InputError("It needs a Discrete observation.")
        super().__init__(options, setup)

class Lonely(replay.MyReplay):
    examples = [{"env.count": 1, "candidates": 3}]

    @classmethod
    def conflicts(cls, options, plan):
        return ["It needs one copy and one frame."] * (plan.count * plan.history > 1)
"""


@pytest.mark.parametrize("name", ["Tabular", "Lonely"])
def test_a_plugin_may_refuse_what_it_is_not_made_for(cli, name):
    Path("particular.py").write_text(PARTICULAR, "utf-8")
    assert cli("plugins", "test", f"particular.py:{name}").stdout.endswith("\n6 passed\n")


@pytest.mark.every_backend
def test_a_network_may_be_a_function():
    by_name = {check.name: check for check in checks(f"{OWN_PARTS}:plain")}
    by_name["options"].run()
    by_name["shapes"].run()


def test_a_missing_package_is_a_reason_to_skip(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    result = cli("plugins", "test", "qtool:atari")
    assert (result.exit_code, "1 passed, 5 skipped" in result.stdout) == (0, True)


def test_a_plugins_metric_never_replaces_the_runs_own():
    kind = f"{BROKEN}:TakesAMetricsName"
    last = rows(qtool.train(QUICK, overrides={"exploration.kind": kind}).run_dir / "progress.csv")[
        -1
    ]
    assert (int(last["episodes"]) > 0, last["plugin_episodes"]) == (True, "-1")


def marks_of(check):
    table, kind, *_ = check.subject.split()
    if kind in ("screen", "dino") and check.name != "options":
        return [needs_a_browser, *[SLOW] * ((kind, check.name) != ("screen", "real_time"))]
    return [SLOW] * (table in ("network", "agent") or "atari" in check.subject)


@pytest.mark.parametrize(
    "check", [pytest.param(c, marks=marks_of(c)) for c in checks("qtool", trust=True)], ids=str
)
def test_the_built_ins_pass(check):
    try:
        check.run()
    except SkipTest as reason:
        if check.subject.split()[1] in ("screen", "dino"):
            raise AssertionError from reason
        raise


def test_the_kit_presses_no_keys_without_trust(cli):
    assert "press keys. Allow that with --trust" in " ".join(
        cli("plugins", "test", "qtool:screen").stdout.split()
    )


def test_a_sound_environment_in_real_time_passes():
    for check in checks(f"{BROKEN}:InRealTime"):
        check.run()


def test_the_command_gives_the_fix_and_fails(cli):
    result = cli("plugins", "test", f"{BROKEN}:HasNoUpdateAxis", "--json")
    outcomes = {row["check"]: row["outcome"] for row in json.loads(result.stdout)["checks"]}
    assert result.exit_code == 1
    assert list(outcomes.values()) == ["passed", "failed", *["skipped"] * 4]
    assert "Fix: Give a NumPy array" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qtol", "Did you mean `qtool`?"),
        ("qtool:unifrom", "Did you mean `uniform`?"),
        ("mine.py", "mine.py:MyClass"),
        ("mine.py:Mine", "There is no file"),
        ("", "no installed package"),
        ("x" * 5000, "no installed package"),
        (f"{BROKEN}:Scaling", "none of the base classes"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_wrong_name_is_refused(cli, name, message):
    result = cli("plugins", "test", name)
    assert (result.exit_code, message in result.stderr) == (2, True)
