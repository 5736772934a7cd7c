"""Fetching loose files from URLs ahead of their turn, many at once."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from vqtok.errors import VqtokError
from vqtok.sources.sample import ByteRange, Content, Sample, load
from vqtok.storage.locations import is_url
from vqtok.storage.remote import REQUESTS_AT_ONCE


def fetched(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Workers then get bytes, and need neither credentials nor connections of their own."""
    pending: deque[Future[Sample] | Sample] = deque()
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        for sample in samples:
            is_remote = _is_remote(sample.content) or (
                sample.field_files and _is_remote(sample.field_files[0].content)
            )
            pending.append(pool.submit(_fetch, sample) if is_remote else sample)
            while pending and (isinstance(pending[0], Sample) or len(pending) > REQUESTS_AT_ONCE):
                yield _ready(pending.popleft())
        yield from map(_ready, pending)


def _is_remote(content: Content) -> bool:
    return isinstance(content, ByteRange) and is_url(content.path)


def _ready(item: Future[Sample] | Sample) -> Sample:
    return item if isinstance(item, Sample) else item.result()


def _fetch(sample: Sample) -> Sample:
    try:
        files = [f._replace(content=bytes(load(f.content, f.place))) for f in sample.field_files]
        return sample._replace(content=load(sample.content, sample.place), field_files=tuple(files))
    except VqtokError as error:
        return sample._replace(problem=str(error), try_again=True)
