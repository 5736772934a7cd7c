"""The terminal view of `stats`."""

import numpy as np
from rich.table import Table

from vqtok.cli.output import counted, plain, say, show_inputs, stdout
from vqtok.stats.measurement import Measurement
from vqtok.stats.summary import Statistics
from vqtok.stats.table import curves, headline_rows

_WORST = 5
_SPARK_WIDTH = 32


def show(result: Measurement) -> None:
    models = result.by_model()
    if any(info.validation for info in result.recorded):
        say("Recorded on validation images at the end of training:")
    elif result.recorded:
        say("No figures are recorded in this model. Give stats some images to measure it on.")
    if models:
        table = Table(box=None, pad_edge=False)
        table.add_column(no_wrap=True)
        for figures in models:
            table.add_column(plain(figures["model"]), justify="right", overflow="fold")
        for label, cells in headline_rows(models):
            table.add_row(label, *cells)
        stdout.print(table)
    if any(figures.get("even_utilization", 1) <= 0.99 for figures in models):
        say("Too few tokens to fill the codebook: judge utilization by the rows below it.")
    if result.multi_frame:
        say(f"Frame {result.options.frame} of {counted(result.multi_frame, 'multi-frame file')}.")
    for statistics in result.measured:
        _show_usage(statistics)
        _show_worst(statistics)
    if result.subject == "run":
        _show_curves(result.logs)
    if result.passed_over or result.picture_fields:
        say("")
        say("Inputs:")
    show_inputs(result.passed_over, result.picture_fields)


def _show_usage(statistics: Statistics) -> None:
    """A histogram of the codes by how often each was used, in powers of four."""
    if not statistics.usage:
        return
    counts = statistics.usage.counts
    edges = [0, 1, 2]
    while edges[-1] <= counts.max():
        edges.append(edges[-1] * 4)
    heights = np.histogram(counts, edges)[0]
    say("")
    say(f"{statistics.model.name}: codes by times used")
    for low, high, height in zip(edges, edges[1:], heights, strict=False):
        span = f"{low:,}" if high == low + 1 else f"{low:,}-{high - 1:,}"
        bar = _glyphs()[-1] * int(np.ceil(40 * height / heights.max()))
        say(f"  {span:>15} {height:>7,} {bar}")


def _show_worst(statistics: Statistics) -> None:
    order = statistics.by_psnr()
    if len(order) > 1:
        say("")
        say(f"{statistics.model.name}: worst images")
        for index in order[:_WORST]:
            say(f"  {statistics.rows[index].psnr:6.2f} dB  {statistics.rows[index].name}")


def _show_curves(logs: dict[str, list[dict[str, float]]]) -> None:
    """Runs stand under each other, on one scale."""
    runs = {name: curves(log) for name, log in logs.items() if log}
    if not runs:
        say("No step has been logged yet.")
        return
    say("")
    steps = max(log[-1]["step"] for log in logs.values() if log)
    say(f"{'Training, steps 1 to ' + format(steps, ','):<56}{'first':>10}{'last':>10}")
    for label in dict.fromkeys(label for run in runs.values() for label in run):
        lines = {name: run[label] for name, run in runs.items() if label in run}
        means = {name: _means(x[-1] / steps, values) for name, (x, values) in lines.items()}
        everything = np.concatenate(list(means.values()))
        if len(logs) > 1:
            say(f"  {label}")
        for name, (_, values) in lines.items():
            heights = (means[name] - everything.min()) / (np.ptp(everything) or 1) * 7
            spark = "".join(_glyphs()[round(height)] for height in heights)
            heading = f"  {name[-19:]}" if len(logs) > 1 else label
            ends = f"{_short(values[0]):>10}{_short(values[-1]):>10}"
            say(f"  {heading:<21} {spark:<{_SPARK_WIDTH}}{ends}")


def _means(share: float, values: list[float]) -> np.ndarray:
    """One for each column. A curve of few points is stretched, so that all have one axis."""
    width = max(1, round(share * _SPARK_WIDTH))
    parts = np.array_split(np.repeat(values, width), width)
    return np.array([part.mean() for part in parts])


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _glyphs() -> str:
    return "_.:-=+*#" if stdout.options.ascii_only else "▁▂▃▄▅▆▇█"
