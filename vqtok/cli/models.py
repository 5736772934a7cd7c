"""vqtok models"""

from typing import Any

from rich.table import Table

from vqtok.cli import options
from vqtok.cli.output import conclude, say, stdout

EXAMPLES = options.examples("models", "models --json")


def models(as_json: options.Json = False, quiet: options.Quiet = False) -> None:
    """List the bundled models."""
    from vqtok.models.catalog import DEFAULT_MODEL, bundled_models, find_model
    from vqtok.stats.summary import bits_per_pixel

    default = find_model(DEFAULT_MODEL).stem
    rows = [
        {
            "name": info.name,
            "default": info.name == default,
            "stride": info.config.stride,
            "codebook_size": info.config.codebook_size,
            "bits_per_pixel": bits_per_pixel(1, info.config.codebook_size, info.config.stride**2),
            "realism": info.realism if info.config.has_dial else None,
            "fingerprint": info.fingerprint,
            "validation": info.validation,
        }
        for info in bundled_models()
    ]
    conclude({"models": rows}, lambda: _show(rows), as_json=as_json, quiet=quiet)


def _show(rows: list[dict[str, Any]]) -> None:
    table = Table("Model", box=None, pad_edge=False)
    for heading in ("Stride", "Codes", "Bits/pixel", "Realism", "Fingerprint"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(
            row["name"] + " (default)" * row["default"],
            str(row["stride"]),
            f"{row['codebook_size']:,}",
            f"{row['bits_per_pixel']:.3f}",
            "-" if row["realism"] is None else f"{row['realism']:g}",
            row["fingerprint"][:12],
        )
    stdout.print(table)
    say("A name without a version means the newest. v1 is softer, and decodes faster.")
