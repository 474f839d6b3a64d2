"""Writing the files of a new plugin package."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Package:
    name: str
    categories: Sequence[str]

    @property
    def kind(self) -> str:
        return registry.canonical(self.name).removeprefix("qtool-").replace("-", "_")

    @property
    def module(self) -> str:
        """The module's name, with a prefix so that it cannot shadow another module."""
        return f"qtool_{self.kind}"

    def write(self, folder: Path) -> None:
        self._check(folder)
        try:
            for name, text in self._files().items():
                with writing(path := folder / name):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(text, encoding="utf-8")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _check(self, folder: Path) -> None:
        if not re.fullmatch(r"[A-Za-z]([\w-]{0,62}[A-Za-z0-9])?", self.name, re.ASCII):
            raise InputError(
                f"`{self.name}` cannot name a package. Use up to 64 letters, digits, - and _, "
                "from a letter to a letter or a digit, as in `my-replay`."
            )
        if os.path.lexists(folder):
            raise InputError(f"{folder} exists, and is never overwritten. Choose another name.")
        if self.module == "qtool_plugins" or _is_another_package(self.name):
            raise InputError(f"`{self.name}` is an installed package. Choose another name.")
        for entry in registry.installed():
            is_another = registry.canonical(entry.provider) != registry.canonical(self.name)
            if is_another and entry.name == self.kind and entry.category in self.categories:
                raise InputError(
                    f"{entry.provider} has a plugin `{self.kind}` already, and recipes that use it "
                    "would become ambiguous. Choose another name."
                )

    def _files(self) -> dict[str, str]:
        names = {"name": self.name, "kind": self.kind, "module": self.module}
        templates = files("qtool.scaffold.templates")
        return {
            "pyproject.toml": _PYPROJECT.format(**names),
            "README.md": _README.format(**names),
            "recipe.toml": self._recipe(),
            "tests/test_conformance.py": _TEST,
            f"src/{self.module}/__init__.py": self._hooks(),
            **{
                f"src/{self.module}/{name}.py": (templates / f"{name}.py").read_text("utf-8")
                for name in self.categories
            },
        }

    def _hooks(self) -> str:
        classes = {name: registry.CONTRACTS[name].__name__ for name in self.categories}
        lines = [f"from qtool.plugin import {', '.join(sorted(classes.values()))}, hookimpl"]
        lines += [f"from {self.module}.{name} import My{classes[name]}" for name in sorted(classes)]
        lines += ["", f"QTOOL_API = {API_VERSION}"]
        for name, base in classes.items():
            lines += ["", "", "@hookimpl", f"def qtool_{name}() -> dict[str, type[{base}]]:"]
            lines.append(f'    return {{"{self.kind}": My{base}}}')
        return "\n".join(lines) + "\n"

    def _recipe(self) -> str:
        tables = {"env": 'id = "CartPole-v1"\nsuccess_return = 475'}
        keys = TABLES | {"callbacks": f"callbacks.{self.kind}"}
        tables |= {keys[name]: f'kind = "{self.kind}"' for name in self.categories}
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
