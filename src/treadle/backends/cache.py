"""Compiled code on disk, keyed by all that it was made from, so that it can never be stale.

An entry is a digest of its key and code, then the code. Entries are renamed into place, so
processes can share the folder, and any trouble with it costs only a compile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

from treadle import system

LIMIT_BYTES = 256 << 20
_SUFFIX = ".code"


def directory() -> Path:
    if chosen := os.environ.get("TREADLE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("treadle")


def key_of(given: object) -> str:
    return hashlib.sha256(repr(given).encode()).hexdigest()


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def fetch(key: str) -> bytes | None:
    path = directory() / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            # Code is only run if nobody else can have written it.
            data = file.read() if system.is_private(file.fileno()) else b""
    except OSError:
        return None
    if data[:32] != _digest(key, data[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The least recently used go first.
    return data[32:]


def keep(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{os.urandom(8).hex()}{_SUFFIX}"
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write((digest := _digest(key, code)) + code)
            os.replace(draft, folder / (key + _SUFFIX))
        finally:
            draft.unlink(missing_ok=True)
        # Listing a full folder takes as long as a compile, so it is done once for about every
        # thirtieth of the limit that is written. The digest serves as the dice.
        if int.from_bytes(digest[:4]) / 2**32 < 30 * len(code) / LIMIT_BYTES:
            trim(LIMIT_BYTES)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Every entry, the most recently used first."""
    found = []
    for path in directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def trim(limit: int) -> None:
    """Remove the oldest entries until the rest fit in `limit` bytes."""
    total = 0
    for path, status in entries():
        total += status.st_size
        if total > limit:
            path.unlink(missing_ok=True)
