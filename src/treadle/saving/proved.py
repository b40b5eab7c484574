"""A file's graph as it was after being checked, in the disk cache.

Proving that a graph stays inside its arrays takes longer than reading it, and gives the same
outcome every time. The cache is the user's own, so what is found there needs no second proof.
"""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

import numpy as np

from treadle.backends import cache
from treadle.backends.keeping import own_source
from treadle.errors import UnsupportedError
from treadle.graph.dtypes import Array
from treadle.graph.ir import Block
from treadle.saving.graphs import Reader, Writer

_MOST_BYTES = 1 << 20  # Of an entry's tensors.


class Proved(NamedTuple):
    """What takes the place of a file's own graph, with the constants that the proof added."""

    graph: dict[str, Any]
    constants: dict[str, Any]
    tensors: dict[str, Array]


def _key(checksum: str) -> str:
    return cache.key_of(("proved", checksum, own_source(), np.__version__))


def fetch(checksum: str) -> Proved | None:
    data = cache.fetch(_key(checksum)) if own_source() else None
    return None if data is None else pickle.loads(data)


def keep(checksum: str, graph: Block, reader: Reader) -> Proved | None:
    """`reader` read the file. None if the graph cannot be written down."""
    # A file may call its constants anything, so they get one prefix and the new ones another.
    writer = Writer({value: f"file {name}" for name, value in reader.constants.items()})
    try:
        proved = Proved(writer.block(graph), writer.constants, writer.tensors)
    except UnsupportedError:
        return None
    if sum(x.nbytes for x in proved.tensors.values()) > _MOST_BYTES:
        return None
    cache.keep(_key(checksum), pickle.dumps(proved))
    return proved
