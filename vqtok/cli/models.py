"""vqtok models"""

from typing import Any

from rich.table import Table

from vqtok.cli import options
from vqtok.cli.output import conclude, say, stdout

EXAMPLES = options.examples("models", "models --json")


def models(as_json: options.Json = False, quiet: options.Quiet = False) -> None:
    """List the bundled models, and the public ones that have names."""
    from vqtok.models.catalog import DEFAULT_MODEL, bundled_models, find_model, info_of
    from vqtok.models.public import PUBLIC_MODELS, cached
    from vqtok.stats.summary import bits_per_pixel

    default = info_of(find_model(DEFAULT_MODEL)).name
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
    public = [
        {"name": name, **model._asdict(), "fetched": cached(name) is not None}
        for name, model in PUBLIC_MODELS.items()
    ]
    conclude(
        {"models": rows, "public": public},
        lambda: _show(rows, public),
        as_json=as_json,
        quiet=quiet,
    )


def _show(rows: list[dict[str, Any]], public: list[dict[str, Any]]) -> None:
    table = Table("Model", box=None, pad_edge=False)
    for heading in ("Stride", "Codes", "Bits/pixel", "Realism", "Fingerprint"):
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(
            f"{row['name']} (default)" if row["default"] else row["name"],
            str(row["stride"]),
            f"{row['codebook_size']:,}",
            f"{row['bits_per_pixel']:.3f}",
            "-" if row["realism"] is None else f"{row['realism']:g}",
            row["fingerprint"][:12],
        )
    stdout.print(table)
    say("A name without a version means the newest. v1 is softer, and decodes faster.")
    table = Table("Public model", "Stride", "Codes", "Licence", "", box=None, pad_edge=False)
    table.columns[1].justify = table.columns[2].justify = "right"
    for row in public:
        size, state = f"{row['codebook_size']:,}", "fetched" if row["fetched"] else ""
        table.add_row(row["name"], str(row["stride"]), size, row["licence"], state)
    stdout.print("", table)
    say("These are fetched on first use. `vqtok import` converts other checkpoints.")
