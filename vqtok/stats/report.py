"""One self-contained HTML page, whose size does not grow with the data set."""

import os
from pathlib import Path
from typing import Any

import jinja2

from vqtok.files.atomic import write_bytes
from vqtok.jobs.stats import Measurement
from vqtok.sources.scan import find_images
from vqtok.stats import plots
from vqtok.stats.summary import Statistics
from vqtok.stats.table import check_stats_output, curves, headline_rows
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
    tokenizers = [load(s.path, device) if s.path else None for s in measured]
    charts = {}
    if measured:
        charts["Code frequency by rank"] = plots.frequency_chart(measured)
    if measurement.subject == "images":
        charts["Spread of PSNR"] = plots.psnr_chart(measured)
    for label, (steps, values) in curves(measurement.log).items():
        charts[label] = plots.curve_chart(label, steps, values)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vqtok.stats", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(
        # Base names only: the page is made to be shared.
        title=", ".join(path.resolve().name for path in measurement.inputs[:5]),
        subject=measurement.subject,
        models=models,
        colours=plots.LINE_COLOURS,
        headlines=headline_rows(models),
        charts=charts,
        examples=_examples(measurement, [t for t in tokenizers if t]),
        full_error=plots.FULL_ERROR,
        codes=[_top_codes(s, t) for s, t in zip(measured, tokenizers, strict=True) if t],
        tables=[(s.model.name, len(s.rows), _rows(s)) for s in measured],
        failed=len(measurement.failed),
    )
    write_bytes(Path(path), page.encode(errors="backslashreplace"))


def _examples(measurement: Measurement, tokenizers: list[Tokenizer]) -> list[dict[str, Any]]:
    """The first model's worst, median and best images, through every model."""
    if measurement.subject != "images":
        return []
    first = measurement.measured[0]
    order = first.by_psnr()
    chosen = {order[len(order) // 2]: "Median", order[-1]: "Best", order[0]: "Worst"}
    names = {first.rows[index].name for index in chosen}
    sources = {s.name: s for s in find_images(measurement.inputs) if s.name in names}
    examples = []
    for index in sorted(chosen, key=order.index):
        name = first.rows[index].name
        pixels = sources[name].picture(measurement.options).pixels
        versions = [
            (s.model.name, s.rows[index].psnr, plots.example_panels(tokenizer, pixels))
            for s, tokenizer in zip(measurement.measured, tokenizers, strict=True)
        ]
        small = max(pixels.shape) < 256
        examples.append({"rank": chosen[index], "name": name, "versions": versions, "small": small})
    return examples


def _top_codes(statistics: Statistics, tokenizer: Tokenizer) -> tuple[str, list[Any]]:
    counts = statistics.usage.counts
    top = [int(code) for code in (-counts).argsort(kind="stable")[:_MOST_CODES] if counts[code]]
    patches = [(c, counts[c] / counts.sum(), plots.code_patch(tokenizer, c)) for c in top]
    return statistics.model.name, patches


def _rows(statistics: Statistics) -> list[Any]:
    order = statistics.by_psnr() or range(len(statistics.rows))
    return [statistics.rows[index] for index in order[:_MOST_ROWS]]
