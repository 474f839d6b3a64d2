"""Writes live-table.svg from a real run in a terminal: python -m docs.photograph"""

import io
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rich._export_format import CONSOLE_SVG_FORMAT
from rich.console import Console
from rich.text import Text

_COMMAND = ["train", "frozenlake"]


def main() -> None:
    terminal = os.environ | {"TTY_COMPATIBLE": "1", "TERM": "xterm-256color", "COLUMNS": "76"}
    with TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "qtool", *_COMMAND]
        shown = subprocess.check_output(words, cwd=folder, env=terminal, encoding="utf-8")
    frames = re.findall(r"\x1b\[36m╭.*?╯", shown, re.DOTALL)
    console = Console(file=io.StringIO(), record=True, width=76)
    console.print(Text.from_ansi(frames[len(frames) * 4 // 5]))
    # Without the fonts that it would fetch.
    template = re.sub(r"@font-face {{.*?}}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    path, title = Path(__file__).with_name("live-table.svg"), " ".join(["qtool", *_COMMAND])
    console.save_svg(str(path), title=title, code_format=template, unique_id="table")


if __name__ == "__main__":
    main()
