import re
from pathlib import Path

import pytest

import qtool
from qtool.plugin import registry
from qtool.plugin.hooks import Hooks
from qtool.plugin.options import describe
from tests.helpers import QUICK, quick_recipe, rows

ALWAYS_LEFT = """
    import numpy as np
    from qtool.plugin import Exploration, Options, hookimpl

    class Always(Exploration):
        '''The same action for ever.'''
        class Options(Options):
            action: int = 0
            '''Which.'''
        def act(self, view, q, progress):
            return np.full(len(view.copies), self.options.action)

    @hookimpl
    def qtool_exploration():
        return {"%s": Always}
"""


def test_a_strangers_plugin_is_validated_and_trains(install):
    install("stranger", ALWAYS_LEFT % "always")
    with pytest.raises(qtool.InputError, match="Did you mean `action`"):
        quick_recipe({"exploration": {"kind": "always", "acton": 1}})
    overrides = {"exploration": {"kind": "always", "action": 1}, "train.warmup_steps": 0}
    run = qtool.train(QUICK, overrides=overrides, quiet=True)
    assert max(int(row["length"]) for row in rows(run.run_dir / "episodes.csv")) <= 11


def test_a_shared_name_needs_its_provider_but_the_default_stays(install):
    install("stranger", ALWAYS_LEFT % "linear")
    with pytest.raises(qtool.InputError, match='"qtool:linear" or "stranger:linear"'):
        quick_recipe({"exploration.kind": "linear"})
    assert quick_recipe({"exploration.kind": "stranger:linear"}).exploration.options.action == 0
    assert quick_recipe({}).exploration.kind.name == "qtool:linear"


def test_a_run_resumes_once_a_name_of_its_is_shared(install):
    changes = {"exploration.kind": "constant", "exploration.epsilon": 0.3}
    qtool.train(QUICK, out="run", overrides=changes, quiet=True)
    install("stranger", ALWAYS_LEFT % "constant")
    changes = {"exploration.kind": "qtool:constant", "train.steps": 500}
    qtool.resume("run", overrides=changes, quiet=True)
    assert rows("run/progress.csv")[-1]["epsilon"] == "0.3"


def test_a_plugin_keeps_an_option_that_the_core_has_too(install):
    install(
        "stranger",
        """
        from qtool.plugin import Network, Options, hookimpl
        class Mine(Network):
            class Options(Options):
                scale_inputs: str = "a lot"
        @hookimpl
        def qtool_networks():
            return {"mine": Mine}
        """,
    )
    network = quick_recipe({"network": {"kind": "mine", "scale_inputs": "a bit"}}).network
    assert (network.options.scale_inputs, network.core.scale_inputs) == ("a bit", True)
    assert network.to_table()["scale_inputs"] == "a bit"


def test_a_replay_and_an_agent_that_do_not_fit_are_refused(install):
    install(
        "stranger",
        """
        from qtool.plugin import Replay, hookimpl
        class Odd(Replay):
            gives = "sequences"
        @hookimpl
        def qtool_replay():
            return {"odd": Odd}
        """,
    )
    with pytest.raises(qtool.InputError, match=r"gives sequences, but agent\.kind = `dqn`"):
        quick_recipe({"replay.kind": "odd"})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_package", "no_such_package"),
        ("raise SystemExit(3)", "SystemExit"),
        ("QTOOL_API = 3", "needs plugin API 3.*Install a newer qtool"),
        ("from qtool.plugin import Recurrent", "Install a newer qtool"),
        ("from qtool.plugin import hookimpl\n@hookimpl\ndef qtool_netwroks(): ...", "netwroks"),
        (
            "from qtool.plugin import hookimpl\n@hookimpl\ndef qtool_agents(): return {'x': int}",
            r"no subclass of qtool\.plugin\.Agent",
        ),
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(install, source, cause):
    install("broken", source)
    install("stranger", ALWAYS_LEFT % "always")
    with pytest.warns(qtool.QtoolWarning, match=f"`broken` of broken.*{cause}"):
        names = {entry.name for entry in registry.installed()}
    assert {"always", "dqn", "gymnasium"} <= names


def test_every_hook_and_every_built_in_option_is_documented():
    manual = (Path(__file__).parents[2] / "docs/plugins.md").read_text(encoding="utf-8")
    hooks = {name for name in vars(Hooks) if name.startswith("qtool_")}
    assert hooks == {f"qtool_{category}" for category in registry.CONTRACTS}
    assert hooks <= set(re.findall(r"qtool_\w+", manual))
    for entry in registry.installed():
        assert entry.summary
        assert all(option["help"] for option in describe(entry.options).values()), entry.name
