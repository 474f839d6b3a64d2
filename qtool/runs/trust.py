"""Signing the code that a run names, so that `resume` can tell the user's runs from a stranger's.

The signatures are in the run folder. Their key is in the user's home, so no one else can make them.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from qtool.plugin.references import names_a_file
from qtool.recipe.code import IMPORT
from qtool.runs.atomic import WriteError, replacing

_SIGNATURES = ".signatures"
_KEY_BYTES = 32


def sign(folder: Path, risks: Iterable[str]) -> None:
    """Record that this user accepts these risks. If that fails, `resume` will ask about them."""
    claims = [claim for risk in risks for claim in _claims(risk)]
    with suppress(OSError, WriteError):
        if claims:
            _make_a_key()
            text = "".join(f"{_signature(claim)}\n" for claim in claims)
            with replacing(folder / _SIGNATURES) as file:
                file.write_text(text, "ascii")


def unsigned(folder: Path, risks: list[str]) -> list[str]:
    """Return the risks that this user has not signed in this run folder."""
    with suppress(OSError):
        if os.path.isfile(path := folder / _SIGNATURES):
            signed = set(path.read_text("ascii", errors="replace").split())
            return [risk for risk in risks if signed.isdisjoint(map(_signature, _claims(risk)))]
    return risks


def _claims(risk: str) -> Iterator[bytes]:
    """Yield what is signed: the risk as it reads, and the content of the code that it names.

    So the user's file may be edited where it is, or be moved unchanged with the files beside it.
    """
    yield b"risk " + risk.encode(errors="backslashreplace")
    if names_a_file(reference := risk.removeprefix(IMPORT)):
        place, _, name = reference.rpartition(":")
        with suppress(OSError, ValueError):
            files = sorted(filter(Path.is_file, Path(place).parent.glob("*.py")))
            hashes = [(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in files]
            if Path(place) in files:
                yield b"code " + ascii((Path(place).name, name, hashes)).encode()


def _signature(claim: bytes) -> str:
    if len(key := _key_file().read_bytes()) != _KEY_BYTES:
        raise OSError("the key is damaged")
    return hmac.new(key, claim, "sha256").hexdigest()


def _key_file() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if not Path(state).is_absolute():  # it could then lead into a stranger's folder
        raise OSError("there is no home folder")
    return Path(state, "qtool", "key")


def _make_a_key() -> None:
    (path := _key_file()).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    private = partial(os.open, mode=0o600)
    with suppress(FileExistsError), open(path, "xb", opener=private) as file:
        file.write(secrets.token_bytes(_KEY_BYTES))
