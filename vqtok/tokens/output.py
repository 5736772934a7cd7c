"""What token folders and packs share as outputs: knowing what they hold, and what became of it."""

from array import array
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from vqtok.distributed import Team
from vqtok.errors import VqtokError
from vqtok.sources.sample import Sample
from vqtok.tokens.collection import Collection
from vqtok.tokens.info import Encoded, TokenInfo

_DIGEST_DIGITS = 15
_MOST_CANDIDATES = 8


class Refusal(VqtokError):
    """Going on would cost stored samples, so the output is to be left as it was."""


class Output:
    """It says what it holds, and takes results in order. It never drives the job.

    `changes` counts what happened to samples that were stored before.
    """

    def __init__(self) -> None:
        self.changes: Counter[str] = Counter()

    def is_mine(self, number: int, team: Team) -> bool:
        """Whether this rank handles the job's `number`-th sample."""
        return number % team.size == team.rank

    def held(self, name: str) -> tuple[str, ...]:
        """The starts of the digests that need no encoding under this name."""
        return ()

    def stored(self, name: str, digest: str) -> Encoded:
        """The tokens of a digest that is `held`."""
        raise NotImplementedError

    def earlier(self, name: str) -> TokenInfo | None:
        """What is stored under this name."""
        return None

    def put(self, number: int, sample: Sample, encoded: Encoded) -> None:
        """Raises UnusableName if this one sample cannot be stored."""
        raise NotImplementedError

    def keep(self, number: int, sample: Sample) -> TokenInfo | None:
        """The sample could not be read, so whatever is stored for it stays."""
        return None

    def flush(self) -> None:
        """This rank has no more results."""

    def finish(self, team: Team, classes: list[str]) -> None:
        """Every rank has flushed."""

    def take_back(self) -> None:
        """After a Refusal on any rank: remove what this one has written."""


class Holdings:
    """Hashes of stored samples' names and digests, so that memory hardly grows with the output."""

    def __init__(self, infos: Iterable[tuple[str, str]]) -> None:
        """From the name and digest of each row."""
        keys = array("q")
        for name, digest in infos:
            short = _shortened(digest)
            base = name.rpartition("/")[2]
            keys.extend((hash(name), hash(base), hash((base, short)), short))
        table = np.array(keys, np.int64).reshape(-1, 4)
        self._digests = table[:, 3].copy()
        self._orders = table[:, :3].T.argsort(1, kind="stable")
        self._sorted = np.take_along_axis(table[:, :3].T, self._orders, 1).copy()
        self.claimed = np.zeros(len(table), bool)  # the job has a sample of this name
        self.moved = np.zeros(len(table), bool)  # the job has this picture under another name

    def __len__(self) -> int:
        return len(self.claimed)

    def named(self, name: str) -> list[int]:
        return self._rows(0, hash(name))

    def near(self, name: str) -> list[int]:
        """The rows of this name, or else a few with its last part."""
        return self.named(name) or self._rows(1, hash(name.rpartition("/")[2]))

    def copies(self, name: str, digest: str) -> list[int]:
        """A few rows with this picture, and with its name's last part."""
        return self._rows(2, hash((name.rpartition("/")[2], _shortened(digest))))

    def without_namesake(self, names: Iterable[str]) -> np.ndarray:
        """The rows whose names' last parts are not among those of `names`."""
        present = np.fromiter((hash(name.rpartition("/")[2]) for name in names), np.int64)
        return self._orders[1][~np.isin(self._sorted[1], present)]

    def digest(self, row: int) -> str:
        return f"{self._digests[row]:0{_DIGEST_DIGITS}x}"

    def _rows(self, column: int, key: int) -> list[int]:
        if not len(self):
            return []
        keys = self._sorted[column]
        start = int(keys.searchsorted(key))
        same = keys[start : start + _MOST_CANDIDATES].tolist().count(key)
        return self._orders[column, start : start + same].tolist()


class CollectionOutput(Output):
    """A folder of samples with one record. Making one only looks; `put` is the first write."""

    holdings: Holdings

    def __init__(
        self, folder: Path, wanted: Collection, found: Collection | None, *, force: bool
    ) -> None:
        super().__init__()
        if found:
            wanted.check_same(found, folder)
        self.folder, self.wanted, self.found, self.force = folder, wanted, found, force
        # From anywhere else, another picture under a stored name may be a mere namesake.
        self.same_inputs = found is not None and found.inputs == wanted.inputs
        self._classes = set(found.classes if found else ())
        self._last: tuple[int, Encoded] | None = None

    def held(self, name: str) -> tuple[str, ...]:
        return () if self.force else tuple(map(self.holdings.digest, self.holdings.near(name)))

    def stored(self, name: str, digest: str) -> Encoded:
        rows = self.holdings.near(name)
        return self.row(next(r for r in rows if digest.startswith(self.holdings.digest(r))))

    def earlier(self, name: str) -> TokenInfo | None:
        if not (rows := self.holdings.named(name)):
            return None
        info = self.row(rows[0]).info
        # A lone folder's name was stored as a label, but never became a class.
        is_class = not isinstance(info.label, str) or info.label in self._classes
        return (
            info
            if is_class or self.wanted.layout != "pack"
            else info.model_copy(update={"label": None})
        )

    def row(self, row: int) -> Encoded:
        if self._last is None or self._last[0] != row:
            self._last = row, self._read(row)
        return self._last[1]

    def _read(self, row: int) -> Encoded:
        raise NotImplementedError

    def _note_moves(self, info: TokenInfo, own: list[int]) -> None:
        """Inputs given another way have other names: 17.jpg becomes 00.tar/17.jpg."""
        name = info.source.name or ""
        for row in self.holdings.copies(name, info.source.sha256):
            if row not in own and not self.holdings.claimed[row]:
                old = self.row(row)
                short, long = sorted((old.name, name), key=len)
                is_same_sample = long.endswith(f"/{short}") and (
                    old.info.texts.get("txt") in (None, info.texts.get("txt"))
                )
                self.holdings.moved[row] |= self.same_inputs or is_same_sample

    def _note_change(self, old: TokenInfo, new: TokenInfo) -> None:
        if old.source.sha256 != new.source.sha256:
            self.changes["replaced"] += 1
        elif (old.texts, old.label, old.split) != (new.texts, new.label, new.split):
            self.changes["updated"] += 1

    def _unclaimed(self, team: Team) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the rows that the job has under another name, and of those that it lacks."""
        claimed, moved = np.any(team.gather((self.holdings.claimed, self.holdings.moved)), 0)
        return ~claimed & moved, ~claimed & ~moved


def _shortened(digest: str) -> int:
    try:
        return int(digest[:_DIGEST_DIGITS], 16)
    except ValueError:
        return 0
