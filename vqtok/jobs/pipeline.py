"""The one way that pictures take through a job: fetching, reading, network, and out in order."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from vqtok.images.options import ReadOptions
from vqtok.runtime.batching import BatchLimits, Start, in_batches
from vqtok.runtime.workers import Workers
from vqtok.sources.fetching import fetched
from vqtok.sources.read_ahead import ReadRequest, ReadResult, read_ahead, reading_workers
from vqtok.sources.sample import Sample
from vqtok.sources.selection import Selection

Result = TypeVar("Result")
ReadSample = tuple[ReadRequest, ReadResult]


class Pipeline(NamedTuple):
    options: ReadOptions
    selection: Selection
    workers: int | None
    is_large: bool

    def run(
        self,
        samples: Callable[[Workers], Iterable[Sample]],
        network: Start[ReadSample, Result],
        limits: BatchLimits,
        held: Callable[[str], tuple[str, ...]] = lambda name: (),
    ) -> Iterator[tuple[Sample, ReadResult, Result | None]]:
        """`held` gives the starts of the digests that need no decoding under a name."""
        with reading_workers(self.workers) as pool:
            if self.is_large:
                pool.start_processes()
            requests = (ReadRequest(sample, held(sample.name)) for sample in fetched(samples(pool)))
            reads = read_ahead(requests, self.options, self.selection, pool)
            for (request, read), result in in_batches(reads, _shape_of, network, limits):
                yield request.sample, read, result
                read.picture = None


def _shape_of(read: ReadSample) -> tuple[tuple[int, ...], int] | None:
    picture = read[1].picture
    return (picture.views.shape, picture.views.size // 3) if picture else None
