"""What a job leaves for each block of work, and the index into which a commit merges them."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any, ClassVar

from pydantic import Field

from vqtok.jobs.tally import Tally
from vqtok.storage.records import Positive, Record
from vqtok.tokens.collection import Collection, ShardEntry

MANIFEST_FILE = re.compile(r"unit-([0-9a-f]{32})-(\d+)\.json")
# The first and the last name that some samples could have.
NameRange = tuple[str, str]
LAST_LETTER = chr(0x10FFFF)


class Manifest(Record):
    """A unit is one block, unless it is a container: each block then has a shard's worth of it."""

    KIND: ClassVar[str] = "unit"

    key: str = ""  # of its unit. Empty for samples whose inputs are gone or unknown
    block: int = 0
    blocks: Positive = 1
    names: NameRange = ("", LAST_LETTER)
    shards: tuple[ShardEntry, ...] = ()
    tally: Tally = Field(default_factory=Tally)
    try_again: bool = False  # something failed that may not fail next time
    # Until it is committed.
    is_forced: bool = False
    share: float = 0.0  # of its job's input bytes

    @property
    def file(self) -> str:
        return f"unit-{self.key}-{self.block}.json"

    def committed(self) -> "Manifest":
        """Without what the index has for all of them, or what was only this job's news."""
        counts = self.tally.counts.copy()
        del counts["replaced"], counts["updated"]
        account = replace(self.tally.account, declared_classes={})
        tally = replace(self.tally, counts=counts, classes={}, account=account)
        return self.model_copy(update={"tally": tally, "is_forced": False, "share": 0.0})


class PackIndex(Collection):
    """A reader needs only the Collection."""

    shard_size: Positive | None = None
    units: tuple[Manifest, ...] = ()

    def manifests(self) -> tuple[Manifest, ...]:
        """Before version 3, an index had only shards."""
        if not self.finished:
            return ()
        return self.units or tuple(Manifest(shards=(shard,)) for shard in self.shards)

    def to_fields(self) -> dict[str, Any]:
        units = [unit.model_dump(exclude_defaults=True) for unit in self.units]
        return self.model_dump(exclude={"units"}) | {"units": units}


class NameRanges:
    def __init__(self, ranges: Iterable[NameRange]) -> None:
        ordered = sorted(ranges)
        self._firsts = [first for first, _ in ordered]
        self._reach = list(accumulate((last for _, last in ordered), max))

    def overlap(self, names: NameRange) -> bool:
        count = bisect_right(self._firsts, names[1])
        return count > 0 and self._reach[count - 1] >= names[0]
