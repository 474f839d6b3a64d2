"""Any text is shown as text, each warning once, and a closed pipe or terminal loses nothing."""

import errno
import io
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

import qtool
from qtool.cli.output import command
from qtool.errors import describe_error, warn
from qtool.extras import powershell_line
from qtool.runs.checkpoint import read_description
from qtool.runs.console import Console
from tests.helpers import QUICK

NASTY = "a\x1b[2Jb\x9bc\u202ed"
SHOWN = r"a\x1b[2Jb\x9bc\u202ed"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
on_posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX's names, pipes and terminals")


def test_the_console_escapes_text_wherever_it_is():
    table = Table(NASTY)
    table.add_row("[/red][link=x]y")
    for renderable in (NASTY, Text(NASTY), table, Panel("", title=Text(NASTY))):
        console = Console(file=(shown := io.StringIO()), width=80)
        console.print(renderable)
        assert SHOWN in shown.getvalue()
        assert not CONTROL.search(shown.getvalue())


def test_the_console_keeps_its_own_styles():
    console = Console(file=(shown := io.StringIO()), force_terminal=True, color_system="standard")
    console.print(Text.assemble("\x1b", ("\x1bbold", "bold"), "!"))
    assert shown.getvalue() == "\\x1b\x1b[1m\\x1bbold\x1b[0m!\n"


def test_python_gets_errors_and_warnings_escaped():
    assert str(qtool.InputError(NASTY + "\r")) == SHOWN + r"\r"
    with pytest.warns(qtool.QtoolWarning, match=re.escape(SHOWN)):
        warn(NASTY)


def test_an_exception_and_a_usage_error_are_escaped(cli):
    Path("bad.py").write_text(f"raise ValueError({NASTY + chr(13)!r})", encoding="utf-8")
    for words, shown in ((["--set", "env.id=bad.py:E"], SHOWN + r"\r"), ([NASTY], SHOWN)):
        result = cli("train", QUICK, *words)
        assert result.exit_code
        assert shown in result.stderr


@on_posix
def test_the_names_of_a_recipe_and_a_folder_are_escaped(cli, write_recipe):
    recipe = write_recipe({"extends": str(QUICK)}, f"{NASTY}.toml")
    for words in (["check", recipe], ["train", recipe, "--out", NASTY]):
        result = cli(*words)
        assert result.exit_code == 0
        assert SHOWN in result.output
        assert not CONTROL.search(result.output)


def test_a_warning_is_printed_once_per_command(capsys):
    for _ in range(2):
        with command(as_json=False):
            warnings.simplefilter("always")
            for message in ("one", "two", "one"):
                warn(message)
        assert capsys.readouterr().err == "warning: one\nwarning: two\n"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES, errno.ENOENT, errno.EMFILE, None])
def test_only_a_full_disk_is_called_one(number):
    message = describe_error(OSError(number, "It failed"))
    assert "It failed" in message
    assert ("disk has room" in message) == (number == errno.ENOSPC)


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w", encoding="utf-8") as pipe:
        yield pipe


def run(*words, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-m", "qtool", *map(str, words)], **streams, timeout=200)


@on_posix
def test_a_console_outlives_its_pipe_and_its_terminal(closed_pipe):
    window, terminal = os.openpty()
    os.close(window)
    with os.fdopen(terminal, "w", encoding="utf-8") as hung_up:
        for stream in (closed_pipe, hung_up):
            Console(file=stream).print("lost")
            assert os.path.samestat(os.fstat(stream.fileno()), Path(os.devnull).stat())


@pytest.mark.parametrize(
    "words",
    [
        ["recipes", "--json"],
        *(
            pytest.param(words, marks=pytest.mark.slow)
            for words in (["--help"], ["plugins"], ["recipes", "cartpole"], ["check", QUICK])
        ),
    ],
)
def test_a_command_ends_quietly_at_a_closed_pipe(closed_pipe, words):
    result = run(*words, stdout=closed_pipe)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.slow
def test_a_mistake_keeps_its_status_at_a_closed_pipe(closed_pipe):
    assert run("train", "missing", stderr=closed_pipe).returncode == 2


@on_posix
@pytest.mark.slow
@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_command_needs_no_stream(descriptor):
    line = f'"$0" -m qtool recipes --json {descriptor}>&-'
    result = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("stream", "flags"),
    [("stdout", []), pytest.param("stderr", ["--json"], marks=pytest.mark.slow)],
)
def test_a_run_saves_and_stops_at_a_closed_pipe(closed_pipe, stream, flags):
    words = "train", QUICK, "--out", "run", "--set", "train.steps=1e9", *flags
    result = run(*words, **{stream: closed_pipe})
    assert (result.returncode, result.stderr or b"") == (141, b"")
    steps = read_description(Path("run/last.keras")).steps + 100
    assert qtool.resume("run", overrides={"train.steps": steps}, quiet=True).steps == steps


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["qtool", "resume", r"runs\a-1"], r"qtool resume runs\a-1"),
        ([r"C:\A B\python.exe", "-m", "pip"], r'& "C:\A B\python.exe" -m pip'),
        (["qtool", "a(1);b", "x=[1,2]", "it's $5"], """qtool "a(1);b" "x=[1,2]" 'it''s $5'"""),
    ],
)
def test_a_command_is_quoted_for_powershell(words, line):
    assert powershell_line(*words) == line
