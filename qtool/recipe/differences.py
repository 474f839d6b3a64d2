"""How two resolved recipes differ."""

from typing import Any

from qtool.plugin.references import names_a_file


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Dotted keys. The same name from another file is no difference: the file has moved."""
    found = []
    for key in {**old, **new}:
        before, after = old.get(key, False), new.get(key, False)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [f"{key}.{inner}" for inner in differences(before, after)]
        elif _without_places(before) != _without_places(after):
            found.append(key)
    return found


def _without_places(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_places(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_places(item) for item in value]
    return value.rpartition(":")[2] if names_a_file(value) else value
