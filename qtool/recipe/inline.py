"""Formats values as one-line TOML, which tomli-w cannot do."""

import json
from typing import Any


def inline_toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{_key(key)} = {inline_toml(item)}" for key, item in value.items())
        return f"{{ {', '.join(pairs)} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline_toml, value))}]"
    if isinstance(value, float):
        return repr(value)
    if type(value) is int and abs(value) >= 10_000:
        return f"{value:_}"
    return json.dumps(value, ensure_ascii=False, default=str)


def brief_toml(value: Any) -> str:
    """Format a value as one-line TOML, shortened to fit in a message."""
    text = inline_toml(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else inline_toml(key)
