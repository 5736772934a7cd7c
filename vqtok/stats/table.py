"""Figures as rows: the headline table that the terminal and the page share, and the CSV."""

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vqtok.errors import UsageError
from vqtok.images.opening import IMAGE_SUFFIXES
from vqtok.sources.names import CONTAINER_SUFFIXES, TABLE_NAMES
from vqtok.stats.measurement import Measurement
from vqtok.stats.summary import ImageRow
from vqtok.storage.atomic import check_output, write_bytes
from vqtok.tokens.collection import PACK_INDEX
from vqtok.tokens.file import TOKEN_SUFFIXES

_HEADLINES = {
    "stride": ("Stride", "{}"),
    "images": ("Images", "{:,}"),
    "size": ("Size", "{}"),
    "filter": ("Filter", "{}"),
    "realism": ("Realism", "{:g}"),
    "tokens": ("Tokens", "{:,}"),
    "bits_per_pixel": ("Bits per pixel", "{:.4f}"),
    "psnr": ("PSNR", "{:.2f} dB"),
    "mse": ("MSE", "{:.6f}"),
    "ssim": ("SSIM", "{:.4f}"),
    "ms_ssim": ("MS-SSIM", "{:.4f}"),
    "lpips": ("LPIPS", "{:.4f}"),
    "codebook_size": ("Codebook size", "{:,}"),
    "codes_used": ("Codes used", "{:,}"),
    "utilization": ("Utilization", "{:.1%}"),
    "possible_utilization": ("  possible", "{:.1%}"),
    "even_utilization": ("  if used evenly", "{:.1%}"),
    "perplexity": ("Perplexity", "{:,.0f}"),
    "entropy": ("Entropy", "{:.2f} bits"),
}
CURVES = {
    "loss": "Loss",
    "reconstruction_loss": "Reconstruction loss",
    "codebook_loss": "Codebook loss",
    "commitment_loss": "Commitment loss",
    "lpips": "LPIPS at realism 1",
    "critic_loss": "Discriminator loss",
    "psnr": "PSNR (dB)",
    "validation_psnr": "Held-out PSNR (dB)",
    "validation_lpips": "Held-out LPIPS",
    "quantization_error": "‖q − z‖²",
    "norm_ratio": "‖q‖/‖z‖",
    "codes_used": "Codes used",
    "perplexity": "Perplexity",
    "validation_perplexity": "Held-out perplexity",
    "revived": "Revived codes",
}


def headline_rows(models: list[dict[str, Any]]) -> list[tuple[str, list[str]]]:
    """A label and one cell for each model. Rows that say nothing are left out."""
    rows = []
    for key, (label, pattern) in _HEADLINES.items():
        values = [_size_text(m) if key == "size" else m.get(key) for m in models]
        is_bound = key.endswith("_utilization")
        if any(v is not None and not (is_bound and float(v) > 0.99) for v in values):
            rows.append((label, ["-" if v is None else pattern.format(v) for v in values]))
    return rows


def curves(log: list[dict[str, float]]) -> dict[str, tuple[list[float], list[float]]]:
    """Steps and values by label, for the logged figures that are not always zero."""
    series = {}
    for key, label in CURVES.items():
        entries = [entry for entry in log if key in entry]
        if any(entry[key] for entry in entries):
            series[label] = [e["step"] for e in entries], [e[key] for e in entries]
    return series


def write_csv(
    measurement: Measurement, path: str | os.PathLike[str], *, force: bool = False
) -> None:
    """One row for each image and model."""
    if not measurement.measured:
        raise UsageError("The CSV file lists images or token files. Give stats some.")
    check_stats_output(Path(path), measurement.inputs, force=force)
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["model", *ImageRow._fields, "realism"])
    for statistics in measurement.measured:
        model = _as_text(statistics.model.name)
        writer.writerows(
            (model, _as_text(row.name), *row[1:], statistics.realism) for row in statistics.rows
        )
    write_bytes(Path(path), text.getvalue().encode(errors="backslashreplace"), replace=force)


def check_stats_output(path: Path, inputs: Iterable[object], *, force: bool) -> None:
    # By extension, so that a slip with --force cannot land on an image inside an input folder.
    endings = (*IMAGE_SUFFIXES, *TOKEN_SUFFIXES, *CONTAINER_SUFFIXES)
    if path.name.lower().endswith(endings) or path.name.lower() in (*TABLE_NAMES, PACK_INDEX):
        raise UsageError(
            f"{path}: is named like an input. Call it report.html, rows.csv or the like."
        )
    check_output(path, force=force, inputs=[path for path in inputs if isinstance(path, Path)])


def _size_text(figures: dict[str, Any]) -> str | None:
    if not (size := figures.get("size")):
        return None
    text = str(size) if isinstance(size, int) else "x".join(map(str, size))
    return f"{text} in buckets" if figures.get("buckets") else text


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
