"""Cutting a token grid into tiles whose halos cover the network's receptive field."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple


class TileAxis(NamedTuple):
    """One axis of a tile."""

    read: slice  # of the whole, halo included
    write: slice  # of the whole
    keep: slice  # of what was read

    def scaled(self, factor: int) -> "TileAxis":
        return TileAxis(*(slice(part.start * factor, part.stop * factor) for part in self))


def tiles(rows: int, columns: int, side: int, halo: int) -> Iterator[tuple[TileAxis, TileAxis]]:
    """Tiles of at most `side` × `side`, as equal in size as they can be."""
    return product(_axes(rows, side, halo), _axes(columns, side, halo))


def _axes(length: int, side: int, halo: int) -> Iterator[TileAxis]:
    count = -(-length // side)
    for index in range(count):
        start, stop = index * length // count, (index + 1) * length // count
        first = max(0, start - halo)
        read = slice(first, min(length, stop + halo))
        yield TileAxis(read, slice(start, stop), slice(start - first, stop - first))
