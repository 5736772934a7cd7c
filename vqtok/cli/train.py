"""vqtok train"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from vqtok.cli import options
from vqtok.cli.output import (
    conclude,
    counted,
    say,
    show_inputs,
    tolerance,
    warn,
)
from vqtok.cli.progress import ProgressDisplay
from vqtok.distributed import is_launched
from vqtok.errors import UsageError

if TYPE_CHECKING:
    from vqtok.training.job import TrainingResult

EXAMPLES = options.examples(
    "train photos/ -o run --minutes 10",
    "train photos/ -o tuned --from f8",
    "train photos/ -o sharp --from run --objective realism --decoder-only",
)


def train(
    inputs: Annotated[
        list[str], typer.Argument(help="Images, folders, tars, zips, parquet files or arrays.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The run folder.")] = Path("run"),
    config: Annotated[Path | None, typer.Option(help="A TOML recipe; flags override it.")] = None,
    steps: Annotated[int | None, typer.Option(help="Train for this many steps.")] = None,
    minutes: Annotated[float | None, typer.Option(help="Train this long (default 5).")] = None,
    stride: Annotated[int | None, typer.Option(help="Pixels a token: 4, 8 (default), 16.")] = None,
    codebook_size: Annotated[int | None, typer.Option(help="Codes (default 4096).")] = None,
    seed: Annotated[int | None, typer.Option(help="Random seed (default 0).")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Crops a step, on each rank.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The peak rate.")] = None,
    size: options.Size = None,
    filter: Annotated[
        Literal["lanczos", "bicubic", "bilinear", "adm"] | None,
        typer.Option(metavar="NAME", help="For --size: lanczos, bicubic, bilinear or adm."),
    ] = None,
    image_field: options.ImageField = None,
    layout: options.Layout = None,
    tables: options.Tables = None,
    split_field: options.SplitField = None,
    min_size: options.MinSize = None,
    max_failures: options.MaxFailures = 0,
    objective: Annotated[
        Literal["distortion", "realism"] | None,
        typer.Option(help="realism sharpens, with LPIPS and discriminators."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in -o, or start it if there is none.")
    ] = False,
    validate_every: Annotated[
        int | None, typer.Option(metavar="STEPS", help="Default: each tenth of the run.")
    ] = None,
    log: Annotated[
        Literal["tensorboard"] | None,
        typer.Option(metavar="tensorboard", help="Also log to RUN/tensorboard."),
    ] = None,
    start_from: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="MODEL",
            autocompletion=options.complete_model,
            help="Fine-tune this model.",
        ),
    ] = None,
    decoder_only: Annotated[
        bool, typer.Option("--decoder-only", help="With --from: keep stored tokens valid.")
    ] = False,
    quantizer: Annotated[
        Literal["vq", "fsq", "lfq", "simvq"] | None, typer.Option(help="Default: vq.")
    ] = None,
    levels: Annotated[str | None, typer.Option(help="FSQ's levels, as in 8,5,5,5.")] = None,
    gradient: Annotated[
        Literal["straight-through", "rotation", "unscaled-rotation"] | None,
        typer.Option(help="Default: straight-through."),
    ] = None,
    update: Annotated[
        Literal["ema", "loss"] | None, typer.Option(help="How codes move (default ema).")
    ] = None,
    start: Annotated[
        Literal["kmeans", "uniform"] | None,
        typer.Option(help="Where codes start (default kmeans)."),
    ] = None,
    lookup: Annotated[
        Literal["euclidean", "cosine"] | None,
        typer.Option(help="Default: euclidean."),
    ] = None,
    revival: Annotated[
        bool | None, typer.Option("--revival/--no-revival", help="Revive dead codes (on).")
    ] = None,
    beta: Annotated[float | None, typer.Option(help="Codebook loss weight (1).")] = None,
    gamma: Annotated[float | None, typer.Option(help="Commitment weight (0.25).")] = None,
    device: options.Device = "auto",
    force: options.Force = False,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a tokenizer on your own images."""
    from vqtok.training.recipe import Recipe

    recipe = (Recipe.read(config) if config else Recipe()).override(
        steps=steps,
        minutes=minutes,
        stride=stride,
        codebook_size=codebook_size,
        seed=seed,
        validate_every=validate_every,
        batch_size=batch_size,
        learning_rate=learning_rate,
        size=options.parse_size(size),
        filter=filter,
        image_field=image_field,
        objective=objective,
        decoder_only=decoder_only or None,
        quantizer=quantizer,
        levels=None if levels is None else _parse_levels(levels),
        gradient=gradient,
        update=update,
        start=start,
        lookup=lookup,
        revival=revival,
        beta=beta,
        gamma=gamma,
    )
    if start_from is None and not resume:
        recipe.resolved()  # a senseless recipe is refused without the wait for torch

    from vqtok.training import job

    def on_log(entry: dict[str, float]) -> None:
        progress.note = f"PSNR {entry['psnr']:.2f}, {entry['codes_used']:,} codes"

    with ProgressDisplay("training", "steps", quiet=quiet) as progress:
        result = job.train(
            inputs,
            output,
            recipe,
            layout=layout,
            tables=tables,
            split_field=split_field,
            min_size=min_size,
            start_from=start_from,
            resume=resume,
            force=force,
            device=device,
            log=log,
            on_progress=progress,
            on_log=on_log,
            on_warning=warn,
            distributed=is_launched(),
        )
    if result:
        conclude(asdict(result), lambda: _show(result), as_json=as_json, quiet=quiet)
        # Each was named when it was met.
        if len(result.skipped) > tolerance(max_failures, result.failed_inputs):
            raise typer.Exit(1)


def _parse_levels(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(level) for level in text.strip("[]").replace(",", " ").split())
    except ValueError:
        raise UsageError(f"--levels {text}: not a list of numbers. Write it as 8,5,5,5.") from None


def _show(result: "TrainingResult") -> None:
    figures = result.validation
    say(f"{result.model}: {counted(result.steps, 'step')} in {result.seconds / 60:.1f} min")
    kind = (
        "validation" if result.validation_split else "held-out" if result.held_out else "training"
    )
    images = counted(figures["images"], f"{kind} image")
    if before := result.before:
        say(f"  {images}, before: {_quality(before)}")
        say(f"  {images}, after:  {_quality(figures)}")
        if not result.gained:
            say("  nothing was gained: keep the model that you started from, or train for longer")
    else:
        say(f"  {images}: {_quality(figures)}")
    show_inputs(result.passed_over, {})
    if result.skipped:
        say(f"  {counted(len(result.skipped), 'unreadable image')} skipped")
    if result.kept_model:
        say(f"  the earlier model is kept as {result.kept_model}")
    say(f"  use it with: -m {result.model.parent}")


def _quality(figures: dict[str, Any]) -> str:
    dial = " at realism 0" if "psnr_sharp" in figures else ""
    sharp = figures.get("lpips_sharp")
    return (
        f"PSNR {figures['psnr']:.2f} dB{dial}, "
        + ("" if sharp is None else f"LPIPS {figures['lpips']:.3f} ({sharp:.3f} at its sharpest), ")
        + f"{figures['codes_used']:,} of {figures['codebook_size']:,} codes used"
    )
