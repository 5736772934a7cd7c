"""Training crops as a pure function of the seed and the step, so a resumed run sees the same.

A set that fits in memory is decoded once. A larger one streams through in windows: training
crops from one window while threads decode the next.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

from vqtok.errors import VqtokError
from vqtok.images.read import ReadOptions
from vqtok.sources.sample import ImageSource
from vqtok.sources.scan import find_images
from vqtok.training.recipe import Recipe

_CROP_SIZES = {4: 56, 8: 96, 16: 128}
_BATCH_SIZE = 16
_VALIDATION_SIDE = 512
_STREAMED_SIDE = 1024
_LARGEST_WINDOW = 20_000
# Each streamed pixel is trained on this often, on average, which leaves decoding time to spare.
_REUSE = 2


class TrainingData:
    def __init__(
        self,
        paths: Sequence[Path],
        recipe: Recipe,
        stride: int,
        on_skip: Callable[[str], None],
        *,
        exclude: Path | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        self.recipe, self.rank, self._stride = recipe, rank, stride
        self.skipped: dict[str, str] = {}
        self._on_skip = on_skip
        self._options = ReadOptions(size=recipe.size)
        self._origin = ", ".join(map(str, paths))
        # Ordered by a hash of the name: a fair shuffle that holds out the same images for any seed.
        sources = sorted(find_images(paths, exclude), key=lambda source: _hash(source.name))
        self.signature = _hash("\0".join(source.name for source in sources))

        wanted = min(recipe.validation_images, max(1, len(sources) // 10))
        self.validation: list[tuple[str, np.ndarray]] = []
        remaining = iter(sources)
        shapes = []
        for source in remaining:
            if (pixels := self._read(source)) is not None:
                shapes.append(pixels.shape[:2])
                self.validation.append((source.name, centre(pixels, _VALIDATION_SIDE).copy()))
                if len(shapes) == wanted:
                    break
        if not shapes:
            raise self._nothing_readable()
        rest = list(remaining)
        self.held_out = any(self._read(source) is not None for source in rest)
        rest = rest if self.held_out else sources
        self.images = len(rest)
        self._sources = rest[rank::ranks] if len(rest) >= 16 * ranks else rest

        # A lone validation image is too little to size crops and memory by.
        sample = map(self._read, islice(rest, max(0, 32 - len(shapes))))
        shapes += [pixels.shape[:2] for pixels in sample if pixels is not None]
        typical = int(np.median(np.min(shapes, axis=1)))
        usual = _CROP_SIZES[stride]
        self.crop = recipe.crop_size or max(stride, min(usual, typical) // stride * stride)
        self.batch_size = recipe.batch_size or _BATCH_SIZE * (2 if 3 * self.crop < 2 * usual else 1)
        self._plan_windows(np.maximum(shapes, self.crop + stride - 1))
        self._loader = ThreadPoolExecutor(1)
        self._windows: dict[int, Future[list[np.ndarray]]] = {}
        self._closed = False

    def _plan_windows(self, shapes: np.ndarray) -> None:
        budget = self.recipe.memory_gb * 1e9 / 3
        self.streams = shapes.prod(1).mean() * len(self._sources) > budget
        self._side = max(_STREAMED_SIDE, self.crop)
        pixels = np.minimum(shapes, self._side).prod(1).mean()
        count = min(max(1, int(budget / 2 / pixels)), _LARGEST_WINDOW, len(self._sources))
        self._windows_per_epoch = math.ceil(len(self._sources) / count)
        self._window_steps = math.ceil(_REUSE * count * pixels / (self.batch_size * self.crop**2))

    def batch(self, step: int, draw: int = 0) -> np.ndarray:
        """(N, crop, crop, 3) uint8. `draw` gives further batches at the same step."""
        images = self._window(step // self._window_steps if self.streams else 0)
        rng = np.random.default_rng([self.recipe.seed, self.rank, step, draw])
        crops = np.empty((self.batch_size, self.crop, self.crop, 3), np.uint8)
        for index, choice in enumerate(rng.integers(len(images), size=self.batch_size)):
            crop = _random_region(images[choice], self.crop, rng)
            flip, flat = rng.random(2)
            crops[index] = crop[:, ::-1] if self.recipe.flip and flip < 0.5 else crop
            if flat < self.recipe.flat_share:
                # Photos hold few truly flat areas, and errors there are the easiest to see.
                grey = np.clip(rng.integers(-16, 272), 0, 255)
                crops[index] = crop[0, 0] if rng.random() < 0.3 else grey
        return crops

    def close(self) -> None:
        self._closed = True
        self._loader.shutdown(cancel_futures=True)

    def _window(self, number: int) -> list[np.ndarray]:
        wanted = (number, number + 1) if self.streams else (number,)
        self._windows = {
            n: self._windows.get(n) or self._loader.submit(self._load, n) for n in wanted
        }
        return self._windows[number].result()

    def _load(self, number: int) -> list[np.ndarray]:
        # A window in which every file is broken borrows the next one.
        for window in range(number, number + 2 * self._windows_per_epoch if self.streams else 1):
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                loaded = pool.map(self._load_one, *self._members(window))
                if images := [pixels for pixels in loaded if pixels is not None]:
                    return images
        raise self._nothing_readable()

    def _members(self, window: int) -> tuple[Iterable[int], Iterable[int]]:
        """The indices of a window's sources, and its number once for each."""
        indices = np.arange(len(self._sources))
        if self.streams:
            epoch, part = divmod(window, self._windows_per_epoch)
            order = np.random.default_rng([self.recipe.seed, self.rank, epoch]).permutation(indices)
            indices = order[part :: self._windows_per_epoch]
        return indices.tolist(), [window] * len(indices)

    def _load_one(self, index: int, window: int) -> np.ndarray | None:
        pixels = None if self._closed else self._read(self._sources[index])
        if pixels is None:
            return None
        if self.streams:
            rng = np.random.default_rng([self.recipe.seed, window, index])
            pixels = _random_region(pixels, self._side, rng).copy()
        # Small images are mirrored outwards until a crop can start anywhere within a token.
        # Otherwise the network meets the same few patches again and again, and overfits.
        missing = [max(0, self.crop + self._stride - 1 - side) for side in pixels.shape[:2]]
        padding = [(count // 2, count - count // 2) for count in missing]
        return np.pad(pixels, [*padding, (0, 0)], "symmetric") if any(missing) else pixels

    def _read(self, source: ImageSource) -> np.ndarray | None:
        try:
            return source.picture(self._options).pixels
        except VqtokError as error:
            if source.name not in self.skipped:
                self.skipped[source.name] = str(error)
                self._on_skip(str(error))
            return None

    def _nothing_readable(self) -> VqtokError:
        return VqtokError(
            f"{self._origin}: no readable images to train on. "
            "Give image files, uint8 NHWC .npy arrays, .tar shards, or folders of them."
        )


def centre(pixels: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(0, (length - side) // 2) for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def _random_region(pixels: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    top, left = (rng.integers(max(0, length - side) + 1) for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def _hash(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
