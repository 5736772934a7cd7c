"""One self-contained HTML page, whose size does not grow with the data set."""

import os
from pathlib import Path
from typing import Any

import jinja2

from vqtok.errors import VqtokError
from vqtok.sources.read_ahead import read_sample
from vqtok.stats import plots
from vqtok.stats.measurement import Measurement
from vqtok.stats.summary import Statistics
from vqtok.stats.table import check_stats_output, curves, headline_rows
from vqtok.storage.atomic import write_bytes
from vqtok.storage.locations import identity
from vqtok.tokenizer import Tokenizer, load

_MOST_ROWS = 200
_MOST_CODES = 48


def write_report(
    measurement: Measurement,
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    device: str = "auto",
) -> None:
    """Write the page that `vqtok stats --report` writes."""
    check_stats_output(Path(path), measurement.inputs, force=force)
    measured, models = measurement.measured, measurement.by_model()
    tokenizers = [
        load(s.source, device, precision=s.precision) if s.source else None for s in measured
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vqtok.stats", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(
        # Base names only: the page is made to be shared.
        title=", ".join(Path(identity(path)).name for path in measurement.inputs[:5]),
        subject=measurement.subject,
        models=models,
        colours=plots.LINE_COLOURS,
        headlines=headline_rows(models),
        charts=_charts(measurement),
        legend=list(measurement.logs) or [model["model"] for model in models],
        has_lpips=any(model["lpips"] is not None for model in models),
        examples=_examples(measurement, tokenizers),
        full_error=plots.FULL_ERROR,
        # Where every token bears on the whole picture, a code alone has no look of its own.
        codes=[
            _top_codes(s, t)
            for s, t in zip(measured, tokenizers, strict=True)
            if t and t.backend.halo is not None
        ],
        tables=[(s.model.name, len(s.rows), _rows(s)) for s in measured],
        failed=len(measurement.failed),
    )
    write_bytes(Path(path), page.encode(errors="backslashreplace"), replace=force)


def _charts(measurement: Measurement) -> dict[str, str]:
    measured, charts = measurement.measured, {}
    if any(statistics.usage for statistics in measured):
        charts["Code frequency by rank"] = plots.frequency_chart(measured)
    for key, name, unit in (("psnr", "PSNR", " (dB)"), ("lpips", "LPIPS", "")):
        if any(getattr(row, key) is not None for s in measured for row in s.rows):
            charts[f"Spread of {name}"] = plots.spread_chart(measured, key, name + unit)
    runs = [curves(log) for log in measurement.logs.values()]
    for label in dict.fromkeys(label for run in runs for label in run):
        charts[label] = plots.curve_chart(label, [run.get(label) for run in runs])
    return charts


def _examples(measurement: Measurement, tokenizers: list[Tokenizer | None]) -> list[dict[str, Any]]:
    """The first model's worst, median and best images, through every model."""
    if measurement.scan is None:
        return []
    first = measurement.measured[0]
    order = first.by_psnr()
    chosen = {order[len(order) // 2]: "Median", order[-1]: "Best", order[0]: "Worst"}
    names = {first.rows[index].name for index in chosen}
    samples = {sample.name: sample for sample in measurement.scan.samples() if sample.name in names}
    examples = []
    for index in sorted(chosen, key=order.index):
        name = first.rows[index].name
        picture = name in samples and read_sample(samples[name], measurement.options).picture
        if not picture:
            raise VqtokError(f"{name}: has changed since it was measured. Run stats again.")
        pixels, versions = picture.pixels, []
        counterparts = iter(measurement.counterparts.values())
        for statistics, tokenizer in zip(measurement.measured, tokenizers, strict=True):
            if tokenizer:
                grids, decoded = tokenizer.round_trip(picture.views, statistics.realism)
                panels = plots.example_panels(pixels, decoded[0])
                if tokenizer.backend.halo is not None:
                    panels["Tokens"] = plots.token_map(tokenizer, grids[0])
            else:
                others = next(counterparts)
                panels = plots.example_panels(pixels, others.pixels(samples[name], pixels.shape))
            versions.append((statistics.model.name, statistics.rows[index].psnr, panels))
        small = max(pixels.shape) < 256
        examples.append({"rank": chosen[index], "name": name, "versions": versions, "small": small})
    return examples


def _top_codes(statistics: Statistics, tokenizer: Tokenizer) -> tuple[str, list[Any]]:
    assert statistics.usage
    counts = statistics.usage.counts
    top = [int(code) for code in (-counts).argsort(kind="stable")[:_MOST_CODES] if counts[code]]
    patches = zip(top, counts[top] / counts.sum(), plots.code_patches(tokenizer, top), strict=True)
    return statistics.model.name, list(patches)


def _rows(statistics: Statistics) -> list[Any]:
    order = statistics.by_psnr() or range(len(statistics.rows))
    return [statistics.rows[index] for index in order[:_MOST_ROWS]]
