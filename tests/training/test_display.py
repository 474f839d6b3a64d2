import io
from contextlib import closing

import pytest
from rich.console import Console
from rich.text import Text

from qtool.plugin import Progress
from qtool.runs.formatting import duration, number, sparkline
from qtool.runs.glossary import glossary_for
from qtool.training.callbacks.display import Status, make_renderer
from qtool.training.callbacks.evaluation import Latest
from tests.helpers import quick_recipe


def shown(width=100, **console_settings):
    console = Console(file=io.StringIO(), width=width, _environ={}, **console_settings)
    with closing(make_renderer(console, "[red]mine", glossary_for(quick_recipe({})))) as display:
        for second in range(1, 13):
            metrics = {"mean_return": second, "success_rate": 0.25, "epsilon": 0.125}
            if second == 2:
                metrics |= {"loss": 0.0625, "mean_q": 7.5}
            status = Status(
                progress=Progress(steps=2000 * second, episodes=9, updates=8),
                done=second / 20,
                seconds=second,
                metrics=metrics,
                evaluation=Latest(4000, 33.0, 1.5),
            )
            display.show(status)
    return console.file.getvalue()


def test_the_live_table_has_every_metric_and_keeps_the_users_text():
    last_frame = Text.from_ansi(shown(force_terminal=True).rpartition("╭")[2]).plain
    text = " ".join(last_frame.split())
    for words in (
        "[red]mine",
        "━",
        "60% 8.0 s left",
        "steps 24,000 2,000 steps/s",
        "mean return 12 ▁",
        "success rate 25%",
        "ε 0.125",
        "loss 0.0625",
        "mean Q 7.5",
        "evaluation 33 ± 1.5 at step 4,000",
    ):
        assert words in text


@pytest.mark.parametrize("width", [34, 56, 70])
def test_a_narrow_terminal_keeps_each_metric_whole_on_its_row(width):
    lines = Text.from_ansi(shown(width, force_terminal=True).rpartition("╭")[2]).plain.splitlines()
    rows = [" ".join(line.strip("│ ").split()) for line in lines]
    assert max(map(len, lines)) <= width
    assert "…" not in "".join(rows)
    for start in ("steps 24,000", "mean return 12", "success rate 25%", "evaluation 33"):
        assert any(row.startswith(start) for row in rows)


def test_without_a_terminal_there_is_a_plain_line_every_few_seconds():
    title, *lines = shown().splitlines()
    assert title == "[red]mine"
    assert [line.split()[1] for line in lines] == ["2,000", "12,000", "22,000"]
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert "2,000 steps/s | 9.0 s left" in lines[-1]


def test_numbers_for_people():
    assert [number(x) for x in (0.74219, -107.26, 999.96, 12345.6)] == [
        "0.742",
        "-107.3",
        "1000",
        "12,346",
    ]
    assert [duration(x) for x in (1.26, 125, 7260)] == ["1.3 s", "2 min 05 s", "2 h 01 min"]
    assert sparkline([0, 0, 3, 3, 7, 7], 3) == "▁▄█"
    assert sparkline([5, 5], 9) == "▁▁"
