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
from vqtok.images.write import is_named_as_ours, stamp_in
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


class Order(NamedTuple):
    sample: Sample
    held: tuple[str, ...] = ()  # starts of digests that need no decoding


@dataclass(slots=True)
class Reading:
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
    orders: Iterable[Order], options: ReadOptions, selection: Selection, pool: Workers
) -> Iterator[tuple[Order, Reading]]:
    pending: deque[tuple[list[Order], Submitted[tuple[list[Reading], float]]]] = deque()
    remaining, count = iter(orders), 1
    while True:
        while len(pending) < pool.backlog and (chunk := _chunk(remaining, count)):
            pending.append((chunk, pool.submit(_read_chunk, chunk, options, selection)))
        if not pending:
            return
        chunk = pending[0][0]
        readings, seconds = pool.result(pending.popleft()[1], chunk[0].sample.place)
        size = sum(reading.picture.views.nbytes for reading in readings if reading.picture)
        growth = min(4, _CHUNK_SECONDS / max(seconds, 1e-6), _CHUNK_BYTES / max(size, 1))
        count = min(max(1, round(len(chunk) * growth)), _CHUNK_SAMPLES)
        for order, reading in zip(chunk, readings, strict=True):
            if reading.postponed is not None:
                _decode(order.sample, reading, reading.postponed, options, options.max_pixels)
            yield order, reading


def read_sample(sample: Sample, options: ReadOptions) -> Reading:
    """One picture without its fields, at once."""
    return _read(
        Order(sample._replace(field_files=())),
        options,
        Selection(reads="pictures"),
        options.max_pixels,
    )


def is_ours(sample: Sample, content: Content) -> bool:
    """Whether it is a picture that vqtok made, lying among the user's own."""
    if not (sample.may_be_ours and isinstance(content, bytes)):
        return False
    return bool(stamp_in(content)) or is_named_as_ours(sample.place)


def is_small(sample: Sample, content: bytes | np.ndarray, selection: Selection) -> bool:
    least = selection.min_size or 0
    return least > 0 and short_side(content, sample.place) < least


def _chunk(orders: Iterator[Order], count: int) -> list[Order]:
    chunk, size = [], 0
    for order in orders:
        chunk.append(order)
        content = order.sample.content
        size += len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)
        if len(chunk) == count or size >= _CHUNK_BYTES:
            break
    return chunk


def _read_chunk(
    orders: list[Order], options: ReadOptions, selection: Selection
) -> tuple[list[Reading], float]:
    began, readings, room = time.perf_counter(), [], _CHUNK_PIXELS
    for order in orders[1:]:
        prefetch(order.sample.content)
    for order in orders:
        most = _SHRUNK_PIXELS if options.size and room > 0 else max(0, room)
        readings.append(reading := _read(order, options, selection, most))
        room -= reading.picture.views.size // 3 if reading.picture else 0
    return readings, time.perf_counter() - began


def _read(order: Order, options: ReadOptions, selection: Selection, most_pixels: int) -> Reading:
    sample = order.sample
    reading = Reading(Annotation({}, sample.label, sample.split), problem=sample.problem)
    reading.try_again = sample.try_again
    if sample.problem:
        return reading
    try:
        content = load(sample.content, sample.place)
        reading.digest = digest_of(content)
        is_held = reading.digest.startswith(order.held)
        if not is_held and is_ours(sample, content):
            reading.passed_over_as = OUR_PICTURES
        elif is_small(sample, content, selection):
            reading.passed_over_as = SMALL_PICTURES
        else:
            reading.annotation = annotate(sample, selection)
            if not is_held:
                _decode(sample, reading, content, options, most_pixels)
    except UsageError:
        raise
    except VqtokError as error:
        reading.fail(error)
    except MemoryError:
        reading.fail(TryAgain(f"{sample.place}: does not fit in memory. Use a smaller copy."))
    return reading


def _decode(
    sample: Sample, reading: Reading, content: Content, options: ReadOptions, most_pixels: int
) -> None:
    reading.postponed = None
    try:
        reading.picture = read_picture(
            load(content, sample.place), options, sample.place, reading.digest, most_pixels
        )
    except TooManyPixels as error:
        if most_pixels < options.max_pixels:
            reading.postponed = content if isinstance(content, bytes) else sample.content
        else:
            reading.fail(error)
    except VqtokError as error:
        reading.fail(error)
