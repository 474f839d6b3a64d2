"""Running qtool as a user does, in a process of its own."""

import json
import os
import platform
import subprocess
import sys
import time
from typing import Any


def run(*command: object) -> tuple[str, float]:
    """What a command prints, and the seconds that it takes."""
    started = time.perf_counter()
    result = subprocess.run([str(word) for word in command], capture_output=True, encoding="utf-8")
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout, time.perf_counter() - started


def qtool(*words: object) -> tuple[dict[str, Any], float]:
    """The JSON document of a qtool command, and the seconds that it takes."""
    printed, seconds = run(sys.executable, "-m", "qtool", *words, "--json")
    return json.loads(printed), seconds


def machine() -> str:
    return f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
