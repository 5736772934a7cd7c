"""The report's charts and pictures, each as a data URI."""

import base64
import io

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from vqtok.stats.summary import Statistics
from vqtok.tokenizer import Tokenizer

FULL_ERROR = 64
LINE_COLOURS = [to_hex(colour) for colour in rcParams["axes.prop_cycle"].by_key()["color"]]
_PICTURE_SIDE = 512
_PATCH_CONTEXT = 5


def frequency_chart(measured: list[Statistics]) -> str:
    figure, axes = _chart("Code, by rank", "Share of tokens")
    for statistics in measured:
        counts = np.sort(statistics.usage.counts[statistics.usage.counts > 0])[::-1]
        axes.loglog(np.arange(1, len(counts) + 1), counts / max(1, counts.sum()))
    return _chart_uri(figure)


def psnr_chart(measured: list[Statistics]) -> str:
    figure, axes = _chart("PSNR (dB)", "Images")
    scores = [[row.psnr or 0.0 for row in statistics.rows] for statistics in measured]
    bins = np.histogram_bin_edges(np.concatenate(scores), 30).tolist()
    for values in scores:
        axes.hist(values, bins, alpha=0.6)
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return _chart_uri(figure)


def curve_chart(label: str, steps: list[float], values: list[float]) -> str:
    figure, axes = _chart("Step", label)
    axes.plot(steps, values, marker="." if len(steps) < 20 else "", linewidth=1)
    if min(values) > 0 and max(values) > 10 * min(values):
        axes.set_yscale("log")
    return _chart_uri(figure)


def example_panels(tokenizer: Tokenizer, pixels: np.ndarray) -> dict[str, str]:
    grid, decoded = tokenizer.round_trip(pixels)
    error = (np.maximum(pixels, decoded) - np.minimum(pixels, decoded)).max(2)
    heat = colormaps["inferno"](np.arange(256) / FULL_ERROR, bytes=True)[:, :3]
    palette = np.random.default_rng(0).integers(256, size=(tokenizer.codebook_size, 3), dtype="u1")
    return {
        "Original": _picture_uri(pixels),
        "Reconstruction": _picture_uri(decoded),
        "Error": _picture_uri(heat[np.asarray(_shrunk(error))]),
        "Tokens": _picture_uri(palette[np.asarray(_shrunk(grid.astype(np.int32), smooth=False))]),
    }


def code_patch(tokenizer: Tokenizer, code: int) -> str:
    """The middle of a grid filled with this code."""
    stride, side = tokenizer.stride, _PATCH_CONTEXT * tokenizer.stride
    pixels = tokenizer.decode_grids(np.full((1, _PATCH_CONTEXT, _PATCH_CONTEXT), code), side, side)
    middle = slice(_PATCH_CONTEXT // 2 * stride, (_PATCH_CONTEXT // 2 + 1) * stride)
    return _picture_uri(pixels[0, middle, middle])


def _chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((4.8, 3.0), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _chart_uri(figure: Figure) -> str:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return _uri("png", file)


def _shrunk(values: np.ndarray, *, smooth: bool = True) -> Image.Image:
    image = Image.fromarray(values)
    method = Image.Resampling.LANCZOS if smooth else Image.Resampling.NEAREST
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE), method, reducing_gap=3.0 if smooth else None)
    return image


def _picture_uri(pixels: np.ndarray) -> str:
    image, file = _shrunk(pixels), io.BytesIO()
    image.save(file, "WEBP", lossless=max(image.size) <= _PICTURE_SIDE // 2, quality=92)
    return _uri("webp", file)


def _uri(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
