"""Cropping and augmenting on the device. The host draws the numbers, and never waits."""

import numpy as np
import torch
from torch import Tensor

from vqtok.training.recipe import Recipe

_LUMA = (0.299, 0.587, 0.114)


class Window:
    """Pictures as one flat array on the device."""

    def __init__(
        self, pictures: list[list[tuple[np.ndarray, float]]], device: torch.device
    ) -> None:
        """It empties `pictures` as it goes, so that they are not in memory twice."""
        table = [
            (*pixels.shape[:2], chance) for versions in pictures for pixels, chance in versions
        ]
        heights, widths, chances = map(np.array, zip(*table, strict=True))
        self._heights, self._widths, self._totals = heights, widths, chances.cumsum()
        ends = (heights * widths).cumsum()
        self._starts = ends - heights * widths
        self._pixels = torch.empty(int(ends[-1]), 3, dtype=torch.uint8, device=device)
        self._luma = torch.tensor(_LUMA, dtype=torch.float32, device=device)
        end = len(self._pixels)
        while pictures:
            for pixels, _ in reversed(pictures.pop()):
                flat = np.require(pixels, requirements=("C", "W")).reshape(-1, 3)
                self._pixels[end - len(flat) : end] = torch.from_numpy(flat)
                end -= len(flat)

    def crops(self, count: int, side: int, recipe: Recipe, rng: np.random.Generator) -> Tensor:
        """(count, 3, side, side) in −1..1, on 8-bit levels and channels last in memory."""
        first, down, across = self._send(self._walks(count, side, recipe, rng))[..., None, None]
        ramp = torch.arange(side, device=self._pixels.device)
        places = first + down * ramp[:, None] + across * ramp
        levels = self._pixels.index_select(0, places.flatten()).view(count, side, side, 3).float()
        if recipe.jitter:
            levels = self._jittered(levels, rng)
        if recipe.flat_share:
            levels = self._flattened(levels, recipe.flat_share, rng)
        return levels.div_(127.5).sub_(1).permute(0, 3, 1, 2)

    def _walks(self, count: int, side: int, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
        """(3, count): where each crop starts, and its steps down and across."""
        chosen = self._totals.searchsorted(rng.random(count) * self._totals[-1])
        heights, widths = self._heights[chosen], self._widths[chosen]
        top, left = rng.integers(heights - side + 1), rng.integers(widths - side + 1)
        chances = np.array([0.5 * recipe.flip, *[0.25 * recipe.transpose] * 2])
        mirrored, upside_down, transposed = rng.random((3, count)) < chances[:, None]
        first = self._starts[chosen] + (top + upside_down * (side - 1)) * widths
        first += left + mirrored * (side - 1)
        steps = np.stack([np.where(upside_down, -widths, widths), np.where(mirrored, -1, 1)])
        return np.vstack([first, np.where(transposed, steps[::-1], steps)]).astype(np.int64)

    def _jittered(self, levels: Tensor, rng: np.random.Generator) -> Tensor:
        """Half change in saturation, gamma and gain. A few turn grey, or swap channels."""
        count = len(levels)
        lows, highs = np.array([(0.7, 1.3), (0.8, 1.25), (0.8, 1.2), *[(0.92, 1.08)] * 3]).T
        changes = np.where(rng.random((count, 1)) < 0.5, rng.uniform(lows, highs, (count, 6)), 1)
        kind = rng.random((count, 1))
        changes[:, :1] *= kind >= 0.04
        changes[:, 3:] = np.where(kind >= 0.04, changes[:, 3:], 1) * changes[:, 2:3] * 255
        changes[:, 2:3] = kind > 0.93
        sent = self._send(changes.astype(np.float32))[:, None, None]
        saturation, gamma, swapped, gains = sent.split([1, 1, 1, 3], -1)
        values = levels.div_(255)
        grey = (values * self._luma).sum(-1, keepdim=True)
        values = grey.lerp(values, saturation).clamp_(0, 1).pow_(gamma).mul_(gains)
        return torch.where(swapped > 0, values.flip(-1), values).clamp_(0, 255).round_()

    def _flattened(self, levels: Tensor, share: float, rng: np.random.Generator) -> Tensor:
        """Photos hold few flat or saturated areas, and errors there are the easiest to see."""
        count = len(levels)
        is_flat, kind = rng.random((2, count, 1))
        # The ranges overshoot, which makes pure black, white and primaries common.
        greys, colours = rng.integers(-16, 272, (count, 1)), rng.integers(-64, 320, (count, 3))
        fills = np.hstack([is_flat < share, kind < 0.2, np.where(kind < 0.6, greys, colours)])
        sent = self._send(fills.clip(0, 255).astype(np.float32))[:, None, None]
        flat, own, colour = sent.split([1, 1, 3], -1)
        return torch.where(flat > 0, torch.where(own > 0, levels[:, :1, :1], colour), levels)

    def _send(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        if self._pixels.is_cuda:  # a copy from ordinary memory would wait for the device
            return tensor.pin_memory().to(self._pixels.device, non_blocking=True)
        return tensor.to(self._pixels.device)
