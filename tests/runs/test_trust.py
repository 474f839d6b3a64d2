"""`resume` names a run's code before it imports any, and asks about a stranger's."""

import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w

import qtool
from qtool.cli import consent
from qtool.recipe.code import risks_of
from qtool.recipe.sources import Source, from_overrides
from qtool.runs import trust
from qtool.training import launch
from tests.helpers import QUICK

MARK = "open('it_ran', 'w').close()\n"
WORLD = "import gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1')\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "world.py").write_text(WORLD)
    overrides = {"env.id": f"{folder}/world.py:make", "train.steps": 70, "eval.every_steps": 0}
    qtool.train(QUICK, out=folder / "run", overrides=overrides, quiet=True)
    return folder


@pytest.fixture
def questions(monkeypatch):
    """The questions that a terminal is asked. The answer is the fixture's `answer`."""

    class Questions(list):
        answer = False

    def confirm(question, **_):
        asked.append(question)
        return asked.answer

    asked = Questions()
    monkeypatch.setattr(consent, "_can_ask", lambda: True)
    monkeypatch.setattr("typer.confirm", confirm)
    return asked


def become_another_user(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd() / "another home"))


def read_in_a_terminal(run, **overrides):
    ask = consent.for_a_run(Path(run), trust=False)
    return launch.read_run(Path(run), [from_overrides(overrides, "--set")], ask)


@pytest.mark.parametrize(
    "tables",
    [
        *({table: {"kind": "x.py:X"}} for table in ("env", "network", "replay", "exploration")),
        *({table: {"kind": "x.py:X"}} for table in ("agent", "optimizer")),
        {"env": {"id": "x.py:X"}},
        {"env": {"id": "x:X"}},
        {"env": {"wrappers": ["x.py:X"]}},
        {"eval": {"env": {"id": "x.py:X"}}},
        {"eval": {"env": {"kind": "x.py:X"}}},
        {"callbacks": {"a": {"kind": "x.py:X"}}},
    ],
    ids=str,
)
def test_code_in_any_table_is_named_and_not_imported(tmp_path, tables):
    Path("x.py").write_text(MARK)
    base = Source("base", tmp_path, {"env": {"id": "CartPole-v1"}})
    named = risks_of([base, Source("recipe", tmp_path, tables)])
    assert named == [f"import and run {tmp_path / 'x.py'}:X"]
    assert not Path("it_ran").exists()


def test_installed_modules_and_programs_are_named_too(tmp_path, monkeypatch):
    Path("unwanted.py").write_text(MARK)
    monkeypatch.syspath_prepend(tmp_path)
    callbacks = {"a": {"kind": "unwanted:A"}, "unwanted:C": {}}
    base = Source("base", Path(), {"env": {"id": "CartPole-v1"}, "callbacks": callbacks})
    recipe = Source("recipe", Path(), {"callbacks": {"a": {"kind": "unwanted:B"}}})
    assert risks_of([base, recipe]) == ["import and run unwanted:B", "import and run unwanted:C"]
    assert not Path("it_ran").exists()
    screen = {"kind": "screen", "launch": "some-game --now", "actions": ["left", "right"]}
    game = Source("recipe", Path(), {"env": screen | {"region": [0, 0, 9, 9]}})
    assert "start `some-game --now`" in risks_of([game])


def test_a_strangers_run_is_asked_about_once(cli, project, questions, monkeypatch):
    shutil.copytree(project, "theirs")
    Path("theirs/world.py").write_text(MARK + WORLD)
    become_another_user(monkeypatch)
    refused = cli("resume", "theirs/run")
    assert (refused.exit_code, Path("it_ran").exists()) == (2, False)
    assert f"import and run {Path('theirs/world.py').resolve()}:make" in questions[0]
    questions.answer = True
    for _ in range(2):
        with pytest.warns(qtool.QtoolWarning, match="copied or moved"):
            read_in_a_terminal("theirs/run")
    assert len(questions) == 2


def test_scripts_resume_a_strangers_run_which_stays_a_strangers(cli, project, monkeypatch):
    shutil.copytree(project, "theirs")
    become_another_user(monkeypatch)
    result = cli("resume", "theirs/run", "--set", "train.steps=75")
    assert result.exit_code == 0
    assert result.stderr.startswith(f"Resuming {Path('theirs/run')} will import and run")
    with pytest.warns(qtool.QtoolWarning, match="will import and run .*world.py:make"):
        assert qtool.resume("theirs/run", overrides={"train.steps": 80}, quiet=True).steps == 80
    risk = f"import and run {Path('theirs/world.py').resolve()}:make"
    assert trust.unsigned(Path("theirs/run"), [risk]) == [risk]


def test_trust_skips_the_question(cli, project, questions, monkeypatch):
    shutil.copytree(project, "theirs")
    become_another_user(monkeypatch)
    result = cli("resume", "theirs/run", "--trust", "--set", "agent.gamma=0.1")
    assert "will import and run" in result.stderr
    assert "cannot change" in result.stderr
    assert not questions


def test_the_users_own_run_is_not_asked_about_unless_its_code_was_swapped(project, questions):
    shutil.copytree(project, "copy")
    shutil.copytree(project / "run", "far/away/run")
    Path("typed.py").write_text(WORLD)
    for run in (project / "run", "copy/run", "far/away/run"):
        read_in_a_terminal(run, **{"eval.env.id": "typed.py:make"})
    assert not questions

    recipe = Path("far/away/run/recipe.toml")
    added = {"callbacks": {"a": {"kind": "x.py:X"}}}
    recipe.write_text(tomli_w.dumps(tomllib.loads(recipe.read_text()) | added))
    Path("copy/gymnasium.py").write_text(MARK)
    for run in ("copy/run", "far/away/run"):
        with pytest.raises(qtool.InputError, match="Nothing was run"):
            read_in_a_terminal(run)
