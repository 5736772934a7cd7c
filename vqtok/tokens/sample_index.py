"""Finding stored samples by name or content, in memory that hardly grows with the output."""

from array import array
from collections.abc import Iterable

import numpy as np

_DIGEST_DIGITS = 15
_MOST_CANDIDATES = 8
NAME, FILE_NAME, DIGEST = range(3)


class SampleIndex:
    def __init__(self, samples: Iterable[tuple[str, str]]) -> None:
        """From the name and digest of each row."""
        keys = array("q")
        for name, digest in samples:
            keys.extend((hash(name), hash(name.rpartition("/")[2]), _shortened(digest)))
        self.keys = np.frombuffer(keys, np.int64).reshape(-1, 3).T  # by NAME, FILE_NAME and DIGEST
        self._orders = self.keys.argsort(1, kind="stable")
        self._sorted = np.ascontiguousarray(np.take_along_axis(self.keys, self._orders, 1))

    def __len__(self) -> int:
        return self.keys.shape[1]

    def named(self, name: str) -> int | None:
        """The first row of this name."""
        return next(iter(self._rows(NAME, hash(name))), None)

    def near(self, name: str) -> list[int]:
        """The rows of this name, and a few with its last part, as a moved file has."""
        return self._rows(NAME, hash(name)) + self._rows(FILE_NAME, hash(name.rpartition("/")[2]))

    def with_digest(self, digest: str) -> int | None:
        return next(iter(self._rows(DIGEST, _shortened(digest))), None)

    def digest(self, row: int) -> str:
        """Its start."""
        return f"{self.keys[DIGEST, row]:0{_DIGEST_DIGITS}x}"

    def _rows(self, column: int, key: int) -> list[int]:
        if not len(self):
            return []
        keys = self._sorted[column]
        start = int(keys.searchsorted(key))
        same = keys[start : start + _MOST_CANDIDATES].tolist().count(key)
        return self._orders[column, start : start + same].tolist()


def _shortened(digest: str) -> int:
    try:
        return int(digest[:_DIGEST_DIGITS], 16)
    except ValueError:
        return 0
