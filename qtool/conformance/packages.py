"""Finding the package to test, and the checks of it as a whole."""

import atexit
import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import invalidate_caches
from importlib.metadata import Distribution, PackageNotFoundError, distribution, entry_points
from pathlib import Path
from tempfile import mkdtemp

from qtool.conformance.check import expect
from qtool.errors import InputError, suggest
from qtool.plugin import API_VERSION, registry

_IMPORTS_KERAS = """
import sys
from importlib.metadata import distribution
from qtool.plugin import registry
for entry_point in distribution(sys.argv[1]).entry_points.select(group=registry.GROUP):
    registry.load(entry_point)
print("keras" in sys.modules)
"""


def find_package(name: str) -> Distribution:
    """Find a package by folder or name. A folder comes first, as an installed copy may be old."""
    project = Path(os.path.expanduser(name), "pyproject.toml")
    try:
        return distribution(_mount(project) if os.path.isfile(project) else name)
    except (PackageNotFoundError, ValueError):
        providers = {registry.provider_of(point) for point in entry_points(group=registry.GROUP)}
        raise InputError(
            f"`{name}` is no installed package, and no folder with a pyproject.toml. "
            f"{suggest(name, providers)}"
        ) from None


def _mount(path: Path) -> str:
    """Make a project look installed to this process, as `pip install -e` would. Return its name."""
    try:
        project = tomllib.loads(path.read_text(encoding="utf-8-sig"))["project"]
        name, points = project["name"], project.get("entry-points", {}).get(registry.GROUP, {})
        lines = [f"Name: {name}", f"Version: {project.get('version', 0)}"]
        lines += [f"Requires-Dist: {needed}" for needed in project.get("dependencies", ())]
        listed = [f"[{registry.GROUP}]", *(f"{key} = {place}" for key, place in points.items())]
        stem = re.sub(r"\W+", "_", name)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} cannot be read ({error}). It needs a `name` under [project], and a table "
            "[project.entry-points.qtool]. Mend it, or install the package and give its name."
        ) from error
    atexit.register(shutil.rmtree, site := mkdtemp(), ignore_errors=True)
    (info := Path(site, f"{stem}-0.dist-info")).mkdir()
    (info / "METADATA").write_text("\n".join(lines), encoding="utf-8")
    (info / "entry_points.txt").write_text("\n".join(listed), encoding="utf-8")
    folder = path.parent.resolve()
    sys.path[:0] = [site, str(folder / "src" if (folder / "src").is_dir() else folder)]
    invalidate_caches()
    registry.installed.cache_clear()
    return name


def loading(package: Distribution) -> None:
    points = package.entry_points.select(group=registry.GROUP)
    expect(
        points,
        "It has no entry point for qtool",
        f"Name its module under [project.entry-points.{registry.GROUP}] in pyproject.toml",
    )
    for point in points:
        expect(
            registry.load(point),
            f"`{point.value}` gives no plugin",
            'Return {"name": TheClass} from a hook that is marked with @hookimpl',
        )


def api_version(package: Distribution) -> None:
    for point in package.entry_points.select(group=registry.GROUP):
        expect(
            type(getattr(point.load(), "QTOOL_API", None)) is int,
            f"`{point.value}` does not say which plugin API it needs",
            f"Write QTOOL_API = {API_VERSION} in it",
        )


def requirements(package: Distribution) -> None:
    names = [re.split(r"[^\w.-]", line)[0] for line in package.requires or () if "@" not in line]
    expect(
        "qtool" not in map(registry.canonical, names),
        "It requires `qtool`, so pip would fetch a stranger's package of that name",
        "Take qtool out of its dependencies. QTOOL_API says what it needs",
    )


def light_import(package: Distribution) -> None:
    words = [sys.executable, "-c", _IMPORTS_KERAS, package.name]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run(words, env=environment, capture_output=True, check=True).stdout
    expect(
        printed.split()[-1] == b"False",
        "Loading it imports Keras, which adds seconds to every qtool command",
        "Import Keras inside the methods that use it, and layers of your own in `layer_classes`",
    )


CHECKS = (loading, api_version, requirements, light_import)
