"""The options of an `encode` job, as one object behind the public keywords."""

from dataclasses import dataclass
from typing import NamedTuple

from vqtok.errors import UsageError
from vqtok.images.options import Filter, ReadOptions
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import Precision
from vqtok.runtime.progress import Progress
from vqtok.sources.selection import Selection
from vqtok.storage.locations import Location


@dataclass(frozen=True)
class Request:
    """What a job was asked to do with its output."""

    force: bool = False
    append: bool = False
    prune: bool = False
    part: tuple[int, int] | None = None
    shard_size: int | None = None
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.part and not 0 <= self.part[0] < self.part[1]:
            raise UsageError(
                f"`part={self.part}`: no such part. They count from 0, so the last of 8 is "
                "`part=(7, 8)`."
            )
        if self.limit is not None and (self.limit < 1 or self.part or self.prune):
            raise UsageError("`limit` must be at least 1, and cannot go with `part` or `prune`.")

    @property
    def drops(self) -> bool:
        return (self.prune or self.force) and not self.append


class Settings(NamedTuple):
    paths: list[Location]
    model: ModelSpec | None
    precision: Precision
    options: ReadOptions  # before the model has had its say
    filter: Filter | None
    selection: Selection  # as it was given
    request: Request
    metrics: bool | None
    device: str
    workers: int | None
    on_progress: Progress
