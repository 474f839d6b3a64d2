"""Writing the files of a new plugin package."""

import os
import re
import shutil
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, distribution
from importlib.resources import files
from pathlib import Path

from qtool.errors import InputError, suggest
from qtool.plugin import API_VERSION, registry
from qtool.recipe.kinds import SLOTS, TABLES
from qtool.runs.atomic import writing

_PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}"
version = "0.1.0"
description = "A plugin for qtool"
readme = "README.md"
requires-python = ">=3.11"
# Never list qtool: that name on a package index is another project. QTOOL_API in
# src/{module}/__init__.py says which qtool this needs.
dependencies = []

[project.entry-points.qtool]
{kind} = "{module}"

[tool.hatch.build.targets.wheel]
packages = ["src/{module}"]
"""

_README = """\
# {name}

A plugin for qtool. In this folder, with a Python that has qtool:

```sh
pip install -e . pytest
pytest                     # or: qtool plugins test .
qtool train recipe.toml
```

A recipe picks it with `kind = "{kind}"`. The code is in `src/{module}`.
"""

_TEST = """\
from pathlib import Path

import pytest

from qtool.testing import checks


@pytest.mark.parametrize("check", checks(Path(__file__).parents[1]), ids=str)
def test_conforms(check):
    check.run()
"""


def write_package(name: str, categories: Sequence[str]) -> Path:
    """Write a package with a plugin of each category into ./NAME. Return its code's folder."""
    kind = registry.canonical(name).removeprefix("qtool-").replace("-", "_")
    module = f"qtool_{kind}"  # with a prefix, so that it cannot shadow another module
    _check_name(name, kind, categories)
    templates = files("qtool.scaffold.templates")
    texts = {
        "pyproject.toml": _PYPROJECT.format(name=name, kind=kind, module=module),
        "README.md": _README.format(name=name, kind=kind, module=module),
        "recipe.toml": _recipe(kind, categories),
        "tests/test_conformance.py": _TEST,
        f"src/{module}/__init__.py": _hooks(kind, module, categories),
        **{f"src/{module}/{c}.py": (templates / f"{c}.py").read_text("utf-8") for c in categories},
    }
    try:
        for file, text in texts.items():
            with writing(path := Path(name, file)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
    except BaseException:
        shutil.rmtree(name, ignore_errors=True)
        raise
    return Path(name, "src", module)


def _check_name(name: str, kind: str, categories: Sequence[str]) -> None:
    if not re.fullmatch(r"[A-Za-z]([\w-]{0,62}[A-Za-z0-9])?", name, re.ASCII):
        raise InputError(
            f"`{name}` cannot name a package. Use up to 64 letters, digits, - and _, "
            "from a letter to a letter or a digit, as in `my-replay`."
        )
    if os.path.lexists(name):
        raise InputError(f"{name} exists, and is never overwritten. Choose another name.")
    if kind == "plugins" or _is_another_package(name):  # qtool_plugins holds the built-in ones
        raise InputError(f"`{name}` is an installed package. Choose another name.")
    for entry in registry.installed():
        is_another = registry.canonical(entry.provider) != registry.canonical(name)
        if is_another and entry.name == kind and entry.category in categories:
            raise InputError(
                f"{entry.provider} has a plugin `{kind}` already, and recipes that use it "
                "would become ambiguous. Choose another name."
            )


def _hooks(kind: str, module: str, categories: Sequence[str]) -> str:
    classes = {name: registry.CONTRACTS[name].__name__ for name in categories}
    lines = [f"from qtool.plugin import {', '.join(sorted(classes.values()))}, hookimpl"]
    lines += [f"from {module}.{name} import My{classes[name]}" for name in sorted(classes)]
    lines += ["", f"QTOOL_API = {API_VERSION}"]
    for name, base in classes.items():
        lines += ["", "", "@hookimpl", f"def qtool_{name}() -> dict[str, type[{base}]]:"]
        lines.append(f'    return {{"{kind}": My{base}}}')
    return "\n".join(lines) + "\n"


def _recipe(kind: str, categories: Sequence[str]) -> str:
    tables = {"env": 'id = "CartPole-v1"\nsuccess_return = 475'}
    keys = TABLES | {"callbacks": f"callbacks.{kind}"}
    tables |= {keys[name]: f'kind = "{kind}"' for name in categories}
    tables["train"] = "steps = 20_000"
    return "\n".join(f"[{name}]\n{keys}\n" for name, keys in tables.items())


def read_categories(words: Sequence[str]) -> list[str]:
    """Read `--category` values, which may be singular, a table's name, or separated by commas."""
    known = {name: slot.category for name, slot in SLOTS.items() if slot.category}
    known |= {name: c for c in registry.CONTRACTS for name in (c, c.removesuffix("s"), f"{c}s")}
    names = [name.strip().lower() for word in words for name in word.split(",")]
    for name in set(names) - {"all", *known}:
        raise InputError(f"--category {name} is not known. {suggest(name, registry.CONTRACTS)}")
    return [c for c in registry.CONTRACTS if "all" in names or c in map(known.get, names)]


def _is_another_package(name: str) -> bool:
    try:
        is_a_plugin = distribution(name).entry_points.select(group=registry.GROUP)
    except PackageNotFoundError:
        return False
    return not is_a_plugin or registry.canonical(name) == registry.BUILT_IN
