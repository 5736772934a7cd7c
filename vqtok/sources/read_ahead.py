"""Reading, hashing, decoding and resizing ahead of the network, in order and in bounded memory."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqtok.errors import TryAgain, UsageError, VqtokError
from vqtok.images.options import ReadOptions
from vqtok.images.read import Picture, digest_of, read_picture, short_side
from vqtok.images.write import is_named_as_ours, read_stamp, stamp_in
from vqtok.limits import TooManyPixels
from vqtok.runtime.workers import Submitted, Workers
from vqtok.sources.annotation import Annotation, annotate
from vqtok.sources.sample import OUR_PICTURES, SMALL_PICTURES, Content, Sample, load, prefetch
from vqtok.sources.selection import Selection

# A chunk is long enough to be worth sending, and short enough to spread the work evenly.
_CHUNK_SECONDS = 0.1
_CHUNK_BYTES = 8 << 20
_CHUNK_SAMPLES = 256
# What a worker may decode for one chunk, and of one picture that it will shrink. The rest is left
# for the main process to decode in its turn, so that huge pictures are in memory one at a time.
_CHUNK_PIXELS = 1 << 24
_SHRUNK_PIXELS = 1 << 26


class ReadRequest(NamedTuple):
    sample: Sample
    held: tuple[str, ...] = ()  # starts of digests that need no decoding


@dataclass(slots=True)
class ReadResult:
    """Without a problem or a picture, the sample is held already, or is passed over."""

    annotation: Annotation
    digest: str = ""
    picture: Picture | None = None
    passed_over_as: str = ""
    problem: str = ""
    try_again: bool = False
    postponed: Content | None = None

    def fail(self, error: VqtokError) -> None:
        self.problem = str(error)
        self.try_again |= isinstance(error, TryAgain)


def reading_workers(count: int | None) -> Workers:
    return Workers(count, preload=__name__)


def read_ahead(
    requests: Iterable[ReadRequest], options: ReadOptions, selection: Selection, pool: Workers
) -> Iterator[tuple[ReadRequest, ReadResult]]:
    pending: deque[tuple[list[ReadRequest], Submitted[tuple[list[ReadResult], float]]]] = deque()
    remaining, count = iter(requests), 1
    while True:
        while len(pending) < pool.backlog and (chunk := _chunk(remaining, count)):
            pending.append((chunk, pool.submit(_read_chunk, chunk, options, selection)))
        if not pending:
            return
        chunk = pending[0][0]
        reads, seconds = pool.result(pending.popleft()[1], chunk[0].sample.place)
        size = sum(read.picture.views.nbytes for read in reads if read.picture)
        growth = min(4, _CHUNK_SECONDS / max(seconds, 1e-6), _CHUNK_BYTES / max(size, 1))
        count = min(max(1, round(len(chunk) * growth)), _CHUNK_SAMPLES)
        for request, read in zip(chunk, reads, strict=True):
            if read.postponed is not None:
                _decode(request.sample, read, read.postponed, options, options.max_pixels)
            yield request, read


def read_sample(sample: Sample, options: ReadOptions) -> ReadResult:
    """One picture without its fields, at once."""
    return _read(
        ReadRequest(sample._replace(field_files=())),
        options,
        Selection(reads="pictures"),
        options.max_pixels,
    )


def is_ours(sample: Sample, content: Content) -> bool:
    """Whether it is a picture that vqtok made, lying among the user's own."""
    if not (sample.may_be_ours and isinstance(content, bytes)):
        return False
    return bool(stamp_in(content)) or is_named_as_ours(sample.place)


def is_our_file(sample: Sample) -> bool:
    """As `is_ours`, for a sample whose bytes have not been loaded."""
    place = sample.place
    return sample.may_be_ours and (is_named_as_ours(place) or bool(read_stamp(place)))


def is_small(sample: Sample, content: bytes | np.ndarray, selection: Selection) -> bool:
    least = selection.min_size or 0
    return least > 0 and short_side(content, sample.place) < least


def _chunk(requests: Iterator[ReadRequest], count: int) -> list[ReadRequest]:
    chunk, size = [], 0
    for request in requests:
        chunk.append(request)
        content = request.sample.content
        size += len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
        if len(chunk) == count or size >= _CHUNK_BYTES:
            break
    return chunk


def _read_chunk(
    requests: list[ReadRequest], options: ReadOptions, selection: Selection
) -> tuple[list[ReadResult], float]:
    began, reads, room = time.perf_counter(), [], _CHUNK_PIXELS
    for request in requests[1:]:
        prefetch(request.sample.content)
    for request in requests:
        most = _SHRUNK_PIXELS if options.size and room > 0 else max(0, room)
        reads.append(read := _read(request, options, selection, most))
        room -= read.picture.views.size // 3 if read.picture else 0
    return reads, time.perf_counter() - began


def _read(
    request: ReadRequest, options: ReadOptions, selection: Selection, most_pixels: int
) -> ReadResult:
    sample = request.sample
    read = ReadResult(Annotation({}, sample.label, sample.split), problem=sample.problem)
    read.try_again = sample.try_again
    if sample.problem:
        return read
    try:
        content = load(sample.content, sample.place)
        read.digest = digest_of(content)
        is_held = read.digest.startswith(request.held)
        if not is_held and is_ours(sample, content):
            read.passed_over_as = OUR_PICTURES
        elif is_small(sample, content, selection):
            read.passed_over_as = SMALL_PICTURES
        else:
            read.annotation = annotate(sample, selection)
            if not is_held:
                _decode(sample, read, content, options, most_pixels)
    except UsageError:
        raise
    except VqtokError as error:
        read.fail(error)
    except MemoryError:
        read.fail(TryAgain(f"{sample.place}: does not fit in memory. Use a smaller copy."))
    return read


def _decode(
    sample: Sample, read: ReadResult, content: Content, options: ReadOptions, most_pixels: int
) -> None:
    read.postponed = None
    try:
        read.picture = read_picture(
            load(content, sample.place), options, sample.place, read.digest, most_pixels
        )
    except TooManyPixels as error:
        if most_pixels < options.max_pixels:
            read.postponed = content if isinstance(content, bytes) else sample.content
        else:
            read.fail(error)
    except VqtokError as error:
        read.fail(error)
