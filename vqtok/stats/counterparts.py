"""Pairing originals with another tokenizer's reconstructions, by name."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from vqtok.errors import VqtokError
from vqtok.images.options import ReadOptions
from vqtok.sources.read_ahead import read_sample
from vqtok.sources.sample import Sample
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.storage.names import stem_of


def flat_name(sample: Sample) -> str:
    """Without folders or extension, as `stats --save` names a picture for FID tools."""
    return (sample.name if sample.shares_stem else stem_of(sample.name)).replace("/", "__")


class Counterparts:
    def __init__(self, folder: Path, options: ReadOptions) -> None:
        if not folder.is_dir():
            raise VqtokError(f"{folder}: is not a folder. Give `against` one of reconstructions.")
        self.folder = folder
        self._options = ReadOptions(background=options.background, max_pixels=options.max_pixels)
        self._by_stem: defaultdict[str, list[Sample]] = defaultdict(list)
        self.count = 0
        for sample in Scan([folder], Selection(reads="pictures")).samples():
            stem = stem_of(sample.name).removesuffix(".decoded").replace("/", "__")
            self._by_stem[stem].append(sample._replace(may_be_ours=False))
            self.count += bool(sample.name)

    def check(self, originals: Iterable[Sample]) -> None:
        """Refuse a missing one before any work."""
        for original in originals:
            if original.name and not original.problem:
                self._find(original)

    def pixels(self, original: Sample, shape: tuple[int, ...]) -> np.ndarray:
        """`shape` is that of the original's pixels."""
        sample = self._find(original)
        read = read_sample(sample, self._options)
        if read.picture is None:
            raise VqtokError(read.problem)
        height, width, _ = read.picture.pixels.shape
        if (height, width) != shape[:2]:
            raise VqtokError(
                f"{sample.place}: is {width}x{height}, but its original {original.place} is "
                f"{shape[1]}x{shape[0]}. Reconstruct what `save` wrote, or pass the same `size`."
            )
        return read.picture.pixels

    def _find(self, original: Sample) -> Sample:
        whole, stem = original.name.replace("/", "__"), stem_of(original.name).replace("/", "__")
        alike = self._by_stem.get(stem, [])
        same = [sample for sample in alike if sample.name == original.name]
        # Beside an a.jpg, a.png is only a.png's.
        found = self._by_stem.get(whole) if original.shares_stem or not alike else None
        found = found or same or ([] if original.shares_stem else alike)
        if len(found) == 1:
            return found[0]
        if found:
            raise VqtokError(
                f"{original.place}: both {found[0].place} and {found[1].place} could be its "
                "reconstruction. Remove one."
            )
        raise VqtokError(
            f"{original.place}: has no reconstruction in {self.folder}. "
            "Give each original one of the same name; the extension may differ."
        )
