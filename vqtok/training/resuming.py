"""What must be the same for a run to go on: its recipe, its images and its starting point."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from vqtok.errors import UsageError, VqtokError
from vqtok.models.catalog import ModelSpec, find_model, model_of
from vqtok.sources.sample import Selection
from vqtok.sources.scan import Scan
from vqtok.tokens.info import ModelName
from vqtok.training.checkpoint import CheckpointInfo, RunFolder
from vqtok.training.inventory import Inventory
from vqtok.training.recipe import Recipe

_FREE_ON_RESUME = {
    "steps",
    "minutes",
    "checkpoint_minutes",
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


def inventory_for(
    paths: Sequence[Path],
    recipe: Recipe,
    run: RunFolder,
    saved: CheckpointInfo | None,
    on_skip: Callable[[str], None] | None,
) -> Inventory:
    """The run's images. If it is being resumed, they must be those that it began with."""
    selection, report = Selection(recipe.image_field, fields=False), on_skip or (lambda _: None)
    # A checkpoint of version 1 knows only names. They were longer, and took in our own pictures.
    is_first_version = saved is not None and not saved.content_signature
    for as_before in (False, True)[: 1 + is_first_version]:
        scan = Scan(paths, selection, run.path, _names_from_root(paths) if as_before else None)
        inventory = Inventory(scan, run.path, report, with_ours=as_before)
        if saved is None or (
            saved.data_signature == inventory.name_signature
            and saved.content_signature in ("", inventory.content_signature)
        ):
            return inventory
        inventory.close()
    raise VqtokError(
        f"{run.path}: was started on other images. Give the same inputs to resume, or "
        "fine-tune its model on these with --from."
    )


def _names_from_root(paths: Sequence[Path]) -> list[str]:
    absolute = [Path(os.path.abspath(path)) for path in paths]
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
                f"{run.path}: was not started from {start_from}. Leave --from out."
            ) from None
