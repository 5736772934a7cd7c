"""Training crops as a pure function of the seed and the step, so a resumed run sees the same.

A set that fits in memory is decoded once. A larger one streams through in windows: training
crops from one window while threads decode the next.
"""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, repeat

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vqtok.devices import usable_cores
from vqtok.distributed import SINGLE_PROCESS, ProcessGroup
from vqtok.errors import VqtokError
from vqtok.images.options import ReadOptions
from vqtok.sources.names import INPUT_KINDS
from vqtok.sources.read_ahead import read_sample
from vqtok.sources.sample import Sample
from vqtok.training.crops import Window
from vqtok.training.inventory import Inventory
from vqtok.training.recipe import Recipe

# Crop sizes by stride, the batch size and gigabytes of pictures. A GPU needs more to be kept busy.
_CPU_DEFAULTS = ({4: 56, 8: 96, 16: 128}, 16, 2.0)
_CUDA_DEFAULTS = ({4: 104, 8: 192, 16: 256}, 40, 8.0)
# Which is enough for the defaults, even with discriminators.
_AMPLE_GPU_BYTES = 20e9
_VALIDATION_SIDE = 512
_STREAMED_SIDE = 1024
_LARGEST_WINDOW = 20_000
# Each streamed pixel is trained on this often, on average, which leaves decoding time to spare.
_REUSE = 2
_SMALLEST_SCALED_SIDE = 256
_FIRST_SCALE_WEIGHT = 1.6

Versions = list[tuple[np.ndarray, float]]  # a picture at each scale, with its chance


class TrainingData:
    def __init__(
        self,
        inventory: Inventory,
        recipe: Recipe,
        device: torch.device,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.recipe, self._inventory, self._device, self._rank = (
            recipe,
            inventory,
            device,
            group.rank,
        )
        self._stride = recipe.architecture().stride
        self._options = ReadOptions(recipe.size, recipe.filter)
        samples = inventory.samples
        if inventory.validation and not samples:
            raise VqtokError(
                f"{inventory.scan.origin}: has no training split. Give one, or pass "
                "`layout='none'` to train on every picture."
            )
        wanted = min(recipe.validation_images, max(1, len(samples) // 10))
        wanted = recipe.validation_images if inventory.validation else wanted
        self.validation: list[tuple[str, np.ndarray]] = []
        remaining = iter(inventory.validation or samples)
        shapes = []
        for sample in remaining:
            if (pixels := self._read(sample)) is not None:
                shapes.append(pixels.shape[:2])
                self.validation.append((sample.name, centre(pixels, _VALIDATION_SIDE).copy()))
                if len(shapes) == wanted:
                    break
        if not shapes:
            raise self._nothing_readable()
        rest = samples if inventory.validation else list(remaining)
        self.held_out = any(self._read(sample) is not None for sample in rest)
        rest = rest if self.held_out else samples
        self.images = len(rest)
        self._samples = rest[group.rank :: group.size] if len(rest) >= 16 * group.size else rest

        # A lone validation image is too little to size crops and memory by.
        more = map(self._read, islice(rest, max(0, 32 - len(shapes))))
        shapes += [pixels.shape[:2] for pixels in more if pixels is not None]
        self._choose_sizes(int(np.median(np.min(shapes, axis=1))))
        self._plan_windows(np.maximum(shapes, self.crop + self._stride - 1))
        self._loader = ThreadPoolExecutor(1)
        self._loads: dict[int, Future[list[Versions]]] = {}
        self._window: tuple[int, Window] | None = None
        self._closed = False

    def settings(self) -> dict[str, int | float]:
        """What was chosen here, for the checkpoint's recipe."""
        return {"crop_size": self.crop, "batch_size": self.batch_size, "memory_gb": self._memory_gb}

    def batch(self, step: int, draw: int = 0) -> Tensor:
        """(N, 3, crop, crop) in −1..1, on the device. `draw` gives further batches of a step."""
        window = self._window_of(step // self._window_steps if self.streams else 0)
        rng = np.random.default_rng([self.recipe.seed, self._rank, step, draw])
        return window.crops(self.batch_size, self.crop, self.recipe, rng)

    def close(self) -> None:
        self._closed = True
        self._loader.shutdown(cancel_futures=True)

    def _choose_sizes(self, typical_side: int) -> None:
        recipe, stride = self.recipe, self._stride
        crops, batch_size, memory_gb = _CPU_DEFAULTS
        if self._device.type == "cuda":
            memory = torch.cuda.get_device_properties(self._device).total_memory
            crops, batch_size, memory_gb = _CUDA_DEFAULTS
            share = min(1.0, memory / _AMPLE_GPU_BYTES)
            batch_size, memory_gb = max(4, int(batch_size * share)), memory_gb * share
        elif recipe.objective == "realism":  # VGG costs far more than the network, and steps count
            crops, batch_size = dict.fromkeys(crops, 64), 8
        smallest = 32 if recipe.objective == "realism" else stride
        fitting = min(crops[stride], typical_side) // stride * stride
        self.crop = recipe.crop_size or max(smallest, fitting)
        self.batch_size = recipe.batch_size or batch_size * (
            2 if 3 * self.crop < 2 * crops[stride] else 1
        )
        self._memory_gb = recipe.memory_gb or memory_gb

    def _plan_windows(self, shapes: np.ndarray) -> None:
        sides = shapes.min(1).tolist()
        copies = np.mean([sum(f**2 for f in self._factors(side)) for side in sides])
        budget = self._memory_gb * 1e9 / 3 / copies
        self.streams = shapes.prod(1).mean() * len(self._samples) > budget
        self._side = max(_STREAMED_SIDE, self.crop)
        pixels = np.minimum(shapes, self._side).prod(1).mean()
        count = min(max(1, int(budget / 2 / pixels)), _LARGEST_WINDOW, len(self._samples))
        self._windows_per_epoch = math.ceil(len(self._samples) / count)
        self._window_steps = math.ceil(_REUSE * count * pixels / (self.batch_size * self.crop**2))

    def _window_of(self, number: int) -> Window:
        if self._window is None or self._window[0] != number:
            self._window = None
            loading = self._loads.pop(number, None) or self._loader.submit(self._load, number)
            self._window = number, Window(loading.result(), self._device)
            if self.streams:
                self._loads = {number + 1: self._loader.submit(self._load, number + 1)}
        return self._window[1]

    def _load(self, number: int) -> list[Versions]:
        # A window in which every file is broken borrows the next one.
        for window in range(number, number + 2 * self._windows_per_epoch if self.streams else 1):
            with ThreadPoolExecutor(usable_cores()) as pool:
                loaded = pool.map(self._load_one, self._members(window), repeat(window))
                if pictures := [versions for versions in loaded if versions]:
                    return pictures
        raise self._nothing_readable()

    def _members(self, window: int) -> list[int]:
        indices = np.arange(len(self._samples))
        if self.streams:
            epoch, part = divmod(window, self._windows_per_epoch)
            order = np.random.default_rng([self.recipe.seed, self._rank, epoch]).permutation(
                indices
            )
            indices = order[part :: self._windows_per_epoch]
        return indices.tolist()

    def _load_one(self, index: int, window: int) -> Versions:
        pixels = None if self._closed else self._read(self._samples[index])
        if pixels is None:
            return []
        rng = np.random.default_rng([self.recipe.seed, window, index])
        factors = self._factors(min(pixels.shape[:2]))
        total = _FIRST_SCALE_WEIGHT + len(factors) - 1
        versions = []
        for number, factor in enumerate(factors):
            scaled = pixels if factor == 1 else _scaled(pixels, factor, number)
            if self.streams:
                scaled = _random_region(scaled, self._side, rng).copy()
            versions.append((self._padded(scaled), (1 if number else _FIRST_SCALE_WEIGHT) / total))
        return versions

    def _factors(self, side: int) -> list[float]:
        """The recipe's scales for a picture of this short side, less any nearly equal ones."""
        least = min(1.0, max(_SMALLEST_SCALED_SIDE, self.crop) / side)
        factors: list[float] = []
        for factor in sorted((max(least, scale) for scale in self.recipe.scales), reverse=True):
            if not factors or factors[-1] > 1.08 * factor:
                factors.append(factor)
        return factors

    def _padded(self, pixels: np.ndarray) -> np.ndarray:
        # Small images are mirrored outwards until a crop can start anywhere within a token.
        # Otherwise the network meets the same few patches again and again, and overfits.
        missing = [max(0, self.crop + self._stride - 1 - side) for side in pixels.shape[:2]]
        padding = [(count // 2, count - count // 2) for count in missing]
        return np.pad(pixels, [*padding, (0, 0)], "symmetric") if any(missing) else pixels

    def _read(self, sample: Sample) -> np.ndarray | None:
        read = read_sample(sample, self._options)
        if read.picture is None:
            self._inventory.skip(read.problem)
            return None
        return read.picture.pixels

    def _nothing_readable(self) -> VqtokError:
        kinds = ", ".join(self._inventory.passed_over)
        return VqtokError(
            f"{self._inventory.scan.origin}: no readable images to train on"
            f"{f' (passed over: {kinds:.200})' if kinds else ''}. Give {INPUT_KINDS}."
        )


def centre(pixels: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(0, (length - side) // 2) for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]


def _scaled(pixels: np.ndarray, factor: float, number: int) -> np.ndarray:
    """Filters alternate, so that the model does not learn one filter's ringing."""
    size = round(pixels.shape[1] * factor), round(pixels.shape[0] * factor)
    method = Image.Resampling.BICUBIC if number % 2 else Image.Resampling.LANCZOS
    return np.asarray(Image.fromarray(pixels).resize(size, method))


def _random_region(pixels: np.ndarray, side: int, rng: np.random.Generator) -> np.ndarray:
    top, left = (rng.integers(max(0, length - side) + 1) for length in pixels.shape[:2])
    return pixels[top : top + side, left : left + side]
