"""Run qtool in a subprocess, as a user does, and format the measurements."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

WORKLOADS = Path(__file__).parent / "workloads"


def run(*command: object) -> tuple[str, float]:
    """Run a command, and return its stdout and its duration in seconds."""
    started = time.perf_counter()
    result = subprocess.run([str(word) for word in command], capture_output=True, encoding="utf-8")
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout, time.perf_counter() - started


def qtool(*words: object, python: object = sys.executable) -> tuple[dict[str, Any], float]:
    """Run a qtool command with --json, and return its document and its duration in seconds."""
    elsewhere = [] if python == sys.executable else ["-P"]  # or it would import this checkout
    printed, seconds = run(python, *elsewhere, "-m", "qtool", *words, "--json")
    return json.loads(printed), seconds


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def machine() -> str:
    return f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
