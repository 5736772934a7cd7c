"""The report's charts and pictures, each as a data URI."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from vqtok.stats.summary import Statistics
from vqtok.tokenizer import Tokenizer

FULL_ERROR = 64
LINE_COLOURS = [to_hex(colour) for colour in colormaps["tab10"](range(10))]
_DASHES = ("-", "--", ":", "-.")
_CHART_SIZE = (4.8, 3.0)
_PICTURE_SIDE = 512
_PATCH_CONTEXT = 5


def frequency_chart(measured: list[Statistics]) -> str:
    figure, axes = _chart("Code, by rank", "Share of tokens")
    for index, statistics in enumerate(measured):
        if statistics.usage:
            counts = np.sort(statistics.usage.counts[statistics.usage.counts > 0])[::-1]
            shares = counts / max(1, counts.sum())
            axes.loglog(np.arange(1, len(counts) + 1), shares, **_line(index))
    return _chart_uri(figure)


def spread_chart(measured: list[Statistics], key: str, label: str) -> str:
    """A strip for each model on one scale, so that none hides another."""
    scores = [[v for row in s.rows if (v := getattr(row, key)) is not None] for s in measured]
    bins = np.histogram_bin_edges(np.concatenate(scores), 30).tolist()
    figure = Figure(_CHART_SIZE, dpi=150, layout="constrained")
    strips = figure.subplots(len(scores), sharex=True, sharey=True, squeeze=False)[:, 0]
    for index, (axes, values) in enumerate(zip(strips, scores, strict=True)):
        axes.hist(values, bins, color=_line(index)["color"])
        axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
        _tidy(axes)
    strips[-1].set_xlabel(label)
    figure.supylabel("Images", fontsize="medium")
    return _chart_uri(figure)


def curve_chart(label: str, curves: list[tuple[list[float], list[float]] | None]) -> str:
    """The steps and values of each run that has them."""
    figure, axes = _chart("Step", label)
    for index, curve in enumerate(curves):
        if curve:
            axes.plot(*curve, marker="." if len(curve[0]) < 20 else "", linewidth=1, **_line(index))
    values = [value for curve in curves if curve for value in curve[1]]
    if min(values) > 0 and max(values) > 10 * min(values):
        axes.set_yscale("log")
    return _chart_uri(figure)


def example_panels(pixels: np.ndarray, decoded: np.ndarray) -> dict[str, str]:
    error = (np.maximum(pixels, decoded) - np.minimum(pixels, decoded)).max(2)
    heat = colormaps["inferno"](np.arange(256) / FULL_ERROR, bytes=True)[:, :3]
    return {
        "Original": _picture_uri(pixels),
        "Reconstruction": _picture_uri(decoded),
        "Error": _picture_uri(heat[np.asarray(_shrunk(error))]),
    }


def token_map(tokenizer: Tokenizer, grid: np.ndarray) -> str:
    """Each token in the mean colour of its code, decoded alone."""
    shown = np.asarray(_shrunk(grid.astype(np.int32), smooth=False))
    codes, places = np.unique(shown, return_inverse=True)
    patches = tokenizer.decode_grids(codes[:, None, None], tokenizer.stride, tokenizer.stride, 0)
    return _picture_uri(patches.mean((1, 2)).round().astype(np.uint8)[places.reshape(shown.shape)])


def code_patches(tokenizer: Tokenizer, codes: list[int]) -> list[str]:
    """The middle of a grid filled with each code."""
    stride, side = tokenizer.stride, _PATCH_CONTEXT * tokenizer.stride
    grids = np.tile(np.array(codes, int)[:, None, None], (_PATCH_CONTEXT, _PATCH_CONTEXT))
    middle = slice(_PATCH_CONTEXT // 2 * stride, (_PATCH_CONTEXT // 2 + 1) * stride)
    return [_picture_uri(p[middle, middle]) for p in tokenizer.decode_grids(grids, side, side, 0)]


def _line(index: int) -> dict[str, Any]:
    """Dashes let a line show through one that lies on it."""
    return {"color": LINE_COLOURS[index % len(LINE_COLOURS)], "linestyle": _DASHES[index % 4]}


def _chart(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(_CHART_SIZE, dpi=150, layout="constrained")
    return figure, _tidy(figure.add_subplot(xlabel=x_label, ylabel=y_label))


def _tidy(axes: Axes) -> Axes:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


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
