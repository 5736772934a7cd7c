"""One training run, from inputs to a saved model."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from vqtok.distributed import process_group
from vqtok.errors import UsageError, damaged, require_extra
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import StoredModel, Weights
from vqtok.models.probe import choose_device
from vqtok.models.storable import check_storable
from vqtok.nn import GradientEstimator, Quantizer
from vqtok.runtime.progress import Progress, no_progress
from vqtok.sources.recorded import record_of
from vqtok.sources.selection import Names, Selection, listed, table_places
from vqtok.stats.lpips import Lpips, load_lpips
from vqtok.storage.atomic import remove_partial_files
from vqtok.storage.inputs import Inputs, input_paths
from vqtok.storage.locations import PathLike, identity, on_disk
from vqtok.storage.lock import owning
from vqtok.tokenizer import Tokenizer, load
from vqtok.training.checkpoint import CheckpointInfo, RunFolder
from vqtok.training.custom import CustomParts
from vqtok.training.data import TrainingData
from vqtok.training.inventory import Inventory
from vqtok.training.loop import Hooks, run_steps
from vqtok.training.monitor import Entry
from vqtok.training.recipe import Recipe
from vqtok.training.resuming import check_base, check_custom_parts, inventory_for, resumed_recipe
from vqtok.training.step import Learner
from vqtok.training.tensorboard import tensorboard_log
from vqtok.training.validation import curve_point, has_gained, validate

_DEFAULT_REALISM = 0.5
_logger = logging.getLogger("vqtok")


@dataclass(frozen=True)
class TrainingResult:
    model: Path
    fingerprint: str
    steps: int
    seconds: float
    images: int  # trained on
    validation: dict[str, Any]
    before: dict[str, Any] | None  # the same figures, of the model that it started from
    gained: bool | None
    held_out: bool  # False if a lone image had to serve for validation too
    validation_split: bool  # whether the held-out images are the data set's own
    skipped: list[str]
    failed_inputs: int  # those of the skipped that may hide any number of pictures
    passed_over: dict[str, int]
    kept_model: Path | None  # where the run's earlier model now is


def train(
    inputs: Inputs,
    output: PathLike,
    recipe: Recipe | None = None,
    *,
    layout: Names | None = None,
    tables: Inputs | None = None,
    split_field: str | None = None,
    min_size: int | None = None,
    start_from: ModelSpec | None = None,
    quantizer: Quantizer | None = None,
    estimator: GradientEstimator | None = None,
    resume: bool = False,
    force: bool = False,
    log: Literal["tensorboard"] | None = None,
    device: str = "auto",
    distributed: bool = False,
    on_progress: Progress = no_progress,
    on_log: Callable[[Entry], None] = lambda entry: None,
    on_warning: Callable[[str], None] = _logger.warning,
) -> TrainingResult | None:
    """Train a tokenizer into the folder `output`. Ranks other than the first return None.

    Your own `quantizer` or `estimator` replaces the recipe's, and is trained in place. `on_log`
    gets each entry of the run's log.
    """
    paths, run = input_paths(inputs), RunFolder(on_disk(output))
    if identity(run.path) in map(identity, paths):
        raise UsageError(f"{output}: is also an input. Give the run a folder of its own.")
    if log not in (None, "tensorboard"):
        raise UsageError(f"`log={log!r}`: unknown. Use `log='tensorboard'`.")
    if log:
        require_extra("tensorboard", "`log='tensorboard'`", "tensorboard")
    custom = CustomParts(quantizer, estimator)
    recipe, target = custom.applied_to(recipe or Recipe()), choose_device(device)
    with ExitStack() as stack:
        if target.type == "cuda":
            stack.enter_context(torch.cuda.device(target))
        stack.enter_context(torch.enable_grad())
        group = stack.enter_context(process_group(distributed, target))
        stack.enter_context(owning(run.path, group))
        base = saved = network = None
        if resume and run.can_resume():
            saved, state = run.read_checkpoint()
            check_base(start_from, saved, run)
            check_custom_parts(custom, saved, run)
            recipe = resumed_recipe(recipe, saved, run)
        else:
            base = None if start_from is None else load(start_from, target)
            network = base.native_network("fine-tuning with `start_from`") if base else None
            if base and base.info.config.has_dial and recipe.realism is None:
                recipe = recipe.override(realism=base.realism)
            if network:
                custom.check_fits(recipe, network.config)
            recipe = recipe.resolved(network.config if network else None)
            run.check_replaceable() if force else run.check_unused()
            if resume and group.is_main:
                _logger.warning("%s has no checkpoint, so a run starts.", run.path)
        lpips = None
        if recipe.objective == "realism":
            lpips = load_lpips("The realism objective").to(target)
        # None is still checking the folder when the first one writes.
        group.run_on_main(lambda: remove_partial_files(run.path))

        selection = Selection(
            listed(layout),
            table_places(tables),
            recipe.image_field,
            split_field=split_field,
            min_size=min_size,
            reads="splits",
        )
        inventory = inventory_for(
            paths, selection, run, saved, on_warning if group.is_main else None
        )
        stack.callback(inventory.close)
        data = stack.enter_context(closing(TrainingData(inventory, recipe, target, group)))
        learner = Learner(recipe, target, network, lpips, group, on_warning, custom)
        stack.callback(setattr, learner.network.quantizer, "process_group", None)
        if saved:
            try:
                learner.restore(state)
            except ValueError as error:
                raise damaged(run.checkpoint, str(error)) from error
        else:
            learner.start_codebook(data)
            saved = CheckpointInfo(
                recipe={},
                content_signature=inventory.content_signature,
                custom_parts=custom.names(),
                data_signature=inventory.name_signature,
                selection=record_of(inventory.scan, run.path),
                base_fingerprint=base.fingerprint if base else None,
                before=validate(base, data.validation, lpips).figures if base else None,
            )
        settings = recipe.model_dump(exclude_none=True) | data.settings()
        logs = [run.append_log, on_log]
        if log and group.is_main:
            logs.append(stack.enter_context(tensorboard_log(run.tensorboard, saved.step)))

        def validate_now() -> Entry:
            if quantizer is not None:  # training may have shown what the first test could not
                check_storable(learner.network, str(run.path))
            tokenizer = _as_tokenizer(learner, learner.model_weights())
            return curve_point(tokenizer, data.validation, lpips)

        hooks = Hooks(validate_now, on_progress, logs, on_warning)
        end = run_steps(learner, data, run, saved.model_copy(update={"recipe": settings}), hooks)
        for problems in group.all_gather(list(inventory.skipped)):
            for problem in problems:
                inventory.skip(problem)
        if quantizer is not None:
            check_storable(learner.network, str(run.path))
        return _finish(learner, data, inventory, lpips, run, end) if group.is_main else None


def _as_tokenizer(learner: Learner, weights: Weights) -> Tokenizer:
    model = StoredModel.of("", learner.network.config, weights)
    tokenizer = Tokenizer.of(model, learner.device)
    tokenizer.precision = "fp32"  # since the figures are stored
    return tokenizer


def _finish(
    learner: Learner,
    data: TrainingData,
    inventory: Inventory,
    lpips: Lpips | None,
    run: RunFolder,
    end: CheckpointInfo,
) -> TrainingResult:
    recipe, config, weights = learner.recipe, learner.network.config, learner.model_weights()
    name = recipe.name or run.path.resolve().name
    realism = _DEFAULT_REALISM * config.has_dial if recipe.realism is None else recipe.realism
    tokenizer = _as_tokenizer(learner, weights)
    figures, pairs = validate(tokenizer, data.validation, lpips)
    training = {
        "recipe": end.recipe,
        "steps": end.step,
        "images": data.images,
        "held_out": data.held_out,
        "base_fingerprint": end.base_fingerprint,
    } | ({"custom_parts": end.custom_parts} if end.custom_parts else {})
    notes = {"realism": realism, "validation": figures, "training": training}
    kept = run.save_model(StoredModel.of(name, config, weights, **notes))
    run.save_samples(pairs)
    return TrainingResult(
        model=run.model,
        fingerprint=tokenizer.fingerprint,
        steps=end.step,
        seconds=end.seconds,
        images=data.images,
        validation=figures,
        before=end.before,
        gained=has_gained(end.before, figures) if end.before else None,
        held_out=data.held_out,
        validation_split=bool(inventory.validation),
        skipped=sorted(inventory.skipped),
        failed_inputs=inventory.failed_inputs,
        passed_over=dict(+inventory.passed_over),
        kept_model=kept,
    )
