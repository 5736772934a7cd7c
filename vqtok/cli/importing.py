"""vqtok import"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vqtok.cli import options
from vqtok.cli.output import conclude, counted, say, warn

if TYPE_CHECKING:
    from vqtok.jobs.importing import ImportResult

EXAMPLES = options.examples(
    "import last.ckpt -o mine.safetensors --family taming",
    "import hf://amused/amused-256/vqvae -o amused.safetensors --family amused",
)
_FAMILIES = (
    "llamagen, janus, taming, ldm, chameleon, ibq, maskgit, open-magvit2, showo, diffusers or "
    "amused."
)


def import_model(
    source: Annotated[
        str, typer.Argument(help="A checkpoint, a diffusers folder or an hf:// path.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", help="The .safetensors file to write.")],
    family: Annotated[str | None, typer.Option(help=_FAMILIES)] = None,
    weights: Annotated[
        Literal["ema", "plain"] | None, typer.Option(help="Which set, if the file has both.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Shown in tokens (default: the file's).")] = None,
    filter: options.Filter = None,
    device: options.Device = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Turn a public VQGAN's checkpoint into a model file."""
    from vqtok.jobs import importing

    result = importing.import_model(
        source,
        output,
        family=family,
        weights=weights,
        name=name,
        filter=filter,
        force=force,
        device=device,
    )
    conclude(asdict(result), lambda: _show(result), as_json=as_json, quiet=quiet)
    if result.warning:
        warn(result.warning)


def _show(result: "ImportResult") -> None:
    say(
        f"{result.output}: {result.family}, stride {result.stride}, "
        f"{counted(result.codebook_size, 'code')}, {result.parameters / 1e6:,.1f} M parameters"
        f"{', replacing the old file' if result.replaced else ''}"
    )
    if result.weights:
        other = "plain" if result.weights == "ema" else "ema"
        say(f"  took the {result.weights} weights; --weights {other} takes the other set")
    if result.dropped:
        say(f"  dropped {counted(result.dropped, 'tensor')} that the tokenizer does not need")
    say(f"  PSNR {result.psnr:.2f} dB on a small photo")
    say(f"  --size will resize with {result.filter or 'lanczos'}")
    say(f"  use it with: -m {result.output}")
