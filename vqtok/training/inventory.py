"""The pictures to train on, each at hand in any order, and the signatures that identify them."""

import hashlib
import os
import uuid
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from vqtok.devices import usable_cores
from vqtok.errors import UsageError, VqtokError
from vqtok.images.read import digest_of
from vqtok.sources.annotation import annotate
from vqtok.sources.fetching import fetched
from vqtok.sources.read_ahead import is_ours, is_small
from vqtok.sources.reader import Visit
from vqtok.sources.sample import (
    OUR_PICTURES,
    SMALL_PICTURES,
    Account,
    ByteRange,
    Pixels,
    Sample,
    load,
)
from vqtok.sources.scan import Scan
from vqtok.storage.atomic import remove, writing
from vqtok.storage.npy import ArrayPlace
from vqtok.tokens.splits import of_split

_RESIDENT_BYTES = 256 << 20
_HASHED_TOGETHER = 64


class Inventory:
    """Parquet, zips and compressed tars are read once, forwards. What they yield beyond a
    modest amount is set aside in a file in `scratch`, until `close`.
    """

    def __init__(
        self,
        scan: Scan,
        scratch: Path,
        on_skip: Callable[[str], None],
        *,
        with_ours: bool = False,
        takes: Callable[[Sample], bool] = lambda sample: True,
    ) -> None:
        self.scan = scan
        self.skipped: dict[str, None] = {}
        self.passed_over: Counter[str] = Counter()
        self.failed_inputs = 0
        self._on_skip, self._validating = on_skip, set[str]()
        self._spool = scratch / f".{uuid.uuid4().hex[:12]}.partial"
        self._resident = 0
        found: list[tuple[str, str, Sample]] = []
        visit = Visit(Account(), reads_pictures=True)
        remaining = filter(self._is_wanted, filter(takes, fetched(scan.samples(visit))))
        try:
            with ThreadPoolExecutor(usable_cores()) as pool:
                while chunk := list(islice(remaining, _HASHED_TOGETHER)):
                    for sample, digest in zip(chunk, pool.map(self._digest, chunk), strict=True):
                        if digest == SMALL_PICTURES or (digest == OUR_PICTURES and not with_ours):
                            self.passed_over[digest] += 1
                        elif sample.name:
                            plain = Sample(
                                sample.name, sample.place, sample.content, problem=sample.problem
                            )
                            found.append((_hash(sample.name), digest, self._set_aside(plain)))
                        self.failed_inputs += not sample.place
        except BaseException:
            self.close()
            raise
        self.passed_over += visit.account.passed_over
        # Ordered by a hash of the name: a fair shuffle that holds out the same images for any seed.
        found.sort(key=lambda entry: entry[0])
        self.samples = [sample for _, _, sample in found if sample.name not in self._validating]
        self.validation = [sample for _, _, sample in found if sample.name in self._validating]
        names = [sample.name for sample in self.samples]
        names += [f"/{sample.name}" for sample in self.validation]
        self.name_signature = _hash("\0".join(names))
        self.content_signature = _hash("\0".join(digest for _, digest, _ in found))

    def skip(self, problem: str) -> None:
        if problem not in self.skipped:
            self.skipped[problem] = None
            self._on_skip(problem)

    def close(self) -> None:
        remove(self._spool)

    def _is_wanted(self, sample: Sample) -> bool:
        """Only the training and validation splits are. One without a split counts as training."""
        try:
            split = annotate(sample, self.scan.selection).split
        except UsageError:
            raise
        except VqtokError as error:
            self.skip(str(error))
            return False
        if split == "validation":
            self._validating.add(sample.name)
        elif split not in (None, "train"):
            self.passed_over[of_split(split)] += 1
            return False
        return True

    def _digest(self, sample: Sample) -> str:
        """Or what it is passed over as. Empty for one that cannot be read."""
        try:
            if sample.problem:
                raise VqtokError(sample.problem)
            content = load(sample.content, sample.place)
            if is_small(sample, content, self.scan.selection):
                return SMALL_PICTURES
        except VqtokError as error:
            self.skip(str(error))
            return ""
        return OUR_PICTURES if is_ours(sample, content) else digest_of(content)

    def _set_aside(self, sample: Sample) -> Sample:
        content = sample.content
        if not isinstance(content, bytes | np.ndarray):
            return sample
        self._resident += len(content) if isinstance(content, bytes) else content.nbytes
        if self._resident <= _RESIDENT_BYTES:
            return sample
        with writing(self._spool), self._spool.open("ab") as file:
            start = file.tell()
            file.write(content if isinstance(content, bytes) else content.tobytes())
        if isinstance(content, bytes):
            return sample._replace(content=ByteRange(str(self._spool), start, len(content)))
        place = ArrayPlace(start, content.shape, content.dtype)
        return sample._replace(content=Pixels(str(self._spool), place))


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
