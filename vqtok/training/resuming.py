"""What must be the same for a run to go on: its recipe, its images and its starting point."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vqtok.errors import UsageError, VqtokError
from vqtok.models.catalog import ModelSpec, find_model, model_of
from vqtok.sources.folders import roots_of
from vqtok.sources.recorded import with_recorded
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.storage.locations import Location
from vqtok.tokens.info import ModelName
from vqtok.training.checkpoint import CheckpointInfo, RunFolder
from vqtok.training.custom import CustomParts
from vqtok.training.inventory import Inventory
from vqtok.training.recipe import Recipe

_FREE_ON_RESUME = {
    "steps",
    "minutes",
    "checkpoint_minutes",
    "validate_every",
    "precision",
    "learning_rate",
    "compile",
}


def resumed_recipe(asked: Recipe, saved: CheckpointInfo, run: RunFolder) -> Recipe:
    recipe = Recipe.of(saved.recipe, run.checkpoint)
    for key, value in asked.given().items():
        if key not in _FREE_ON_RESUME and value != getattr(recipe, key):
            raise UsageError(
                f"{run.path}: was started with {key} = {getattr(recipe, key)}, not {value}. "
                "Leave it out to resume, or start a new run."
            )
    return recipe.override(**asked.given())


def check_custom_parts(custom: CustomParts, saved: CheckpointInfo, run: RunFolder) -> None:
    def described(parts: dict[str, str]) -> str:
        return ", ".join(f"the {role} {name}" for role, name in parts.items()) or "built-in parts"

    if custom.names() != saved.custom_parts:
        raise UsageError(
            f"{run.path}: was started with {described(saved.custom_parts)}, not "
            f"{described(custom.names())}. Call vqtok.train with the same, or start a new run."
        )


def inventory_for(
    paths: Sequence[Location],
    selection: Selection,
    run: RunFolder,
    saved: CheckpointInfo | None,
    on_skip: Callable[[str], None] | None,
) -> Inventory:
    """The run's images. If it is being resumed, they must be those that it began with."""
    report = on_skip or (lambda _: None)
    if saved is None:
        return Inventory(Scan(paths, selection, run.path), run.path, report)
    for inventory in _candidates(paths, selection, run.path, saved, report):
        is_same = saved.content_signature in ("", inventory.content_signature)
        if is_same and saved.data_signature == inventory.name_signature:
            return inventory
        inventory.close()
    raise VqtokError(
        f"{run.path}: was started on other images. Give the same inputs to resume, or "
        "fine-tune its model on these with `start_from`."
    )


def _candidates(
    paths: Sequence[Location],
    selection: Selection,
    run: Path,
    saved: CheckpointInfo,
    report: Callable[[str], None],
) -> Iterator[Inventory]:
    if saved.selection is not None:
        yield Inventory(
            Scan(paths, with_recorded(selection, saved.selection, run), run), run, report
        )
        return
    # Earlier releases took every split, and read no .npz or .arrow file.
    selection = replace(selection, reads="pictures")
    scan = Scan(paths, selection, run)
    yield Inventory(scan, run, report, takes=lambda s: not re.search(r"\.(npz/|arrow\[)", s.place))
    if not saved.content_signature:  # version 1's names were longer, and took in our own pictures
        yield Inventory(
            Scan(paths, selection, run, prefixes=roots_of(paths, _names_from_root(paths)).get),
            run,
            report,
            with_ours=True,
        )


def _names_from_root(paths: Sequence[Location]) -> list[str]:
    absolute = [Path(os.path.abspath(str(path))) for path in paths]
    shared = os.path.commonpath([path.parent for path in absolute])
    return [path.relative_to(shared).as_posix() for path in absolute]


def check_base(start_from: ModelSpec | None, saved: CheckpointInfo, run: RunFolder) -> None:
    """The run decides which version of a name it was started from."""
    if start_from is not None:
        find_model(start_from)
        try:
            model_of(
                run.path, ModelName(name="", fingerprint=saved.base_fingerprint or ""), [start_from]
            )
        except VqtokError:
            raise UsageError(
                f"{run.path}: was not started from {start_from}. Leave `start_from` out."
            ) from None
