"""A model's figures on the held-out pictures."""

from typing import Any, NamedTuple

import numpy as np

from vqtok.models.catalog import name_of
from vqtok.stats.lpips import Lpips
from vqtok.stats.quality import compare, mse, psnr
from vqtok.stats.summary import Statistics, mean
from vqtok.stats.usage import CodebookUsage
from vqtok.tokenizer import Tokenizer
from vqtok.training.data import centre
from vqtok.training.monitor import Entry

_LEAST_PSNR_GAIN = 0.02
_LPIPS_SIDE = 256  # during a run, since VGG costs far more than the model


class Validation(NamedTuple):
    figures: dict[str, Any]  # at realism 0; `psnr_sharp` and `lpips_sharp` are at the dial's end
    pairs: list[tuple[np.ndarray, np.ndarray]]  # originals and reconstructions, to look at


def validate(
    tokenizer: Tokenizer, pictures: list[tuple[str, np.ndarray]], lpips: Lpips | None
) -> Validation:
    has_dial = tokenizer.info.config.has_dial
    grids = [tokenizer.encode_pixels(pixels[None]) for _, pixels in pictures]
    figures = []
    for realism in (0.0, 1.0)[: 1 + has_dial]:
        usage = CodebookUsage(tokenizer.codebook_size)
        statistics = Statistics(name_of(tokenizer.info), tokenizer.stride, usage, realism)
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for (name, pixels), grid in zip(pictures, grids, strict=True):
            size = pixels.shape[1], pixels.shape[0]
            decoded = tokenizer.decode_grids(grid, *size, realism)
            errors = compare(pixels[None], decoded, tokenizer.device)[0]
            distance = lpips.compare(pixels[None], decoded)[0] if lpips else None
            statistics.add(name, size, grid, (*errors, distance))
            pairs.append((pixels, decoded[0]))
        figures.append(statistics.figures())
    sharp = {"psnr_sharp": figures[-1]["psnr"]} if has_dial else {}
    sharp |= {"lpips_sharp": figures[-1]["lpips"]} if lpips else {}
    return Validation(figures[0] | sharp, pairs)


def curve_point(
    tokenizer: Tokenizer, pictures: list[tuple[str, np.ndarray]], lpips: Lpips | None
) -> Entry:
    """Only a few of `validate`'s figures, which is cheap enough to repeat during a run."""
    usage, psnrs, distances = CodebookUsage(tokenizer.codebook_size), [], list[float | None]()
    for _, pixels in pictures:
        grid, decoded = tokenizer.round_trip(pixels[None], 0.0)
        usage.add(grid)
        psnrs.append(psnr(mse(pixels, decoded[0])))
        if lpips:
            crop = centre(pixels, _LPIPS_SIDE)[None].copy()
            distances += lpips.compare(crop, tokenizer.round_trip(crop, 1.0)[1])
    figures = {"psnr": mean(psnrs), "perplexity": 2**usage.entropy, "lpips": mean(distances)}
    return {f"validation_{key}": value for key, value in figures.items() if value is not None}


def has_gained(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """By the figure that the run's objective is after."""
    if before.get("lpips_sharp") and after.get("lpips_sharp"):
        return after["lpips_sharp"] < before["lpips_sharp"]
    return after["psnr"] >= before["psnr"] + _LEAST_PSNR_GAIN
