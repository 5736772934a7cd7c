"""One training run, from inputs to a saved model."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vqtok.distributed import process_group
from vqtok.errors import UsageError, VqtokError, damaged
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import StoredModel
from vqtok.models.probe import choose_device
from vqtok.sources.recorded import record_of
from vqtok.sources.selection import Names, Selection, listed, table_places
from vqtok.stats.lpips import Lpips, load_lpips
from vqtok.storage.atomic import remove_partial_files
from vqtok.storage.inputs import Inputs, input_paths
from vqtok.storage.locations import PathLike, identity, on_disk
from vqtok.storage.lock import owning
from vqtok.tokenizer import Tokenizer, load
from vqtok.training.acceleration import PLAIN_STEPS
from vqtok.training.checkpoint import CheckpointInfo, RunFolder
from vqtok.training.data import TrainingData
from vqtok.training.inventory import Inventory
from vqtok.training.monitor import Entry, Monitor
from vqtok.training.recipe import Recipe
from vqtok.training.resuming import check_base, inventory_for, resumed_recipe
from vqtok.training.step import Learner, NonFiniteStep
from vqtok.training.validation import has_gained, validate

_LOG_EVERY = 25
_DEFAULT_REALISM = 0.5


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
    resume: bool = False,
    force: bool = False,
    device: str = "auto",
    distributed: bool = False,
    on_progress: Callable[[float, Entry], None] = lambda share, entry: None,
    on_warning: Callable[[str], None] = lambda message: None,
    on_notice: Callable[[str], None] = lambda message: None,
) -> TrainingResult | None:
    """Train a tokenizer into the folder `output`. Ranks other than the first return None."""
    recipe, paths, run = recipe or Recipe(), input_paths(inputs), RunFolder(on_disk(output))
    if identity(run.path) in map(identity, paths):
        raise UsageError(f"{output}: is also an input. Give the run a folder of its own.")
    target = choose_device(device)
    with ExitStack() as stack:
        if target.type == "cuda":
            stack.enter_context(torch.cuda.device(target))
        stack.enter_context(torch.enable_grad())
        group = stack.enter_context(process_group(distributed, target))
        stack.enter_context(owning(run.path, group))
        base = saved = network = None
        if resume:
            saved, state = run.read_checkpoint()
            check_base(start_from, saved, run)
            recipe = resumed_recipe(recipe, saved, run)
        else:
            base = None if start_from is None else load(start_from, target)
            network = base.native_network("fine-tuning with `start_from`") if base else None
            if base and base.info.config.has_dial and recipe.realism is None:
                recipe = recipe.override(realism=base.realism)
            recipe = recipe.resolved(network.config if network else None)
            run.check_replaceable() if force else run.check_unused()
        lpips = None
        if recipe.objective == "realism":
            lpips = load_lpips("The realism objective", on_notice).to(target)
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
        learner = Learner(recipe, target, network, lpips, group, on_warning)
        if saved:
            try:
                learner.restore(state)
            except ValueError as error:
                raise damaged(run.checkpoint, str(error)) from error
        else:
            learner.start_codebook(data)
            saved = CheckpointInfo(
                recipe={},
                data_signature=inventory.name_signature,
                selection=record_of(inventory.scan, run.path),
                base_fingerprint=base.fingerprint if base else None,
                before=validate(base, data.validation, lpips).figures if base else None,
            )
        start = saved.model_copy(
            update={
                "recipe": recipe.model_dump(exclude_none=True) | data.settings(),
                "content_signature": saved.content_signature
                if resume
                else inventory.content_signature,
            }
        )
        end = _run_steps(learner, data, run, start, on_progress, on_warning)
        for problems in group.all_gather(list(inventory.skipped)):
            for problem in problems:
                inventory.skip(problem)
        return _finish(learner, data, inventory, lpips, run, end) if group.is_main else None


def _run_steps(
    learner: Learner,
    data: TrainingData,
    run: RunFolder,
    saved: CheckpointInfo,
    on_progress: Callable[[float, Entry], None],
    on_warning: Callable[[str], None],
) -> CheckpointInfo:
    recipe, group, monitor = learner.recipe, learner.group, Monitor(learner.recipe)
    step, seconds, first = saved.step, saved.seconds, saved.step

    def checkpoint() -> CheckpointInfo:
        state = learner.state()
        if not all(np.isfinite(values).all() for values in state.values()):
            raise NonFiniteStep
        info = saved.model_copy(update={"step": step, "seconds": seconds})
        group.run_on_main(lambda: run.save_checkpoint(info, state))
        return info

    data.batch(step)  # the first decoding of the images is not training time
    try:
        with _stop_requests() as stop:
            saved = checkpoint()
            group.run_on_main(lambda: run.rewind_log(step))
            began = time.monotonic() - seconds
            while (progress := _progress(recipe, step, seconds)) < 1:
                learner.step(data.batch(step), step, progress)
                step += 1
                if learner.device.type == "cuda" and step <= first + PLAIN_STEPS + 1:
                    began = time.monotonic() - seconds  # nor are compiling and capturing
                # The first rank's clock and any rank's signal decide for all.
                clocks, stops = zip(
                    *group.all_gather((time.monotonic() - began, stop.is_set())), strict=True
                )
                seconds, stopping = clocks[0], any(stops)
                progress = _progress(recipe, step, seconds)
                if step % _LOG_EVERY == 0 or step == 1 or progress >= 1:
                    entry = monitor.entry(step, seconds, *learner.read_figures())
                    if group.is_main:
                        run.append_log(entry)
                        on_progress(min(progress, 1), entry)
                        if warning := monitor.collapse_warning(entry):
                            on_warning(warning)
                due = seconds - saved.seconds >= 60 * recipe.checkpoint_minutes
                if due or stopping or progress >= 1:
                    saved = checkpoint()
                if stopping and progress < 1:
                    raise VqtokError(
                        f"{run.path}: stopped at step {step:,}, with a checkpoint saved. "
                        "Add `resume=True` to the same command to go on."
                    )
    except NonFiniteStep:
        raise VqtokError(
            f"{run.path}: the loss is not finite at step {step:,}. The checkpoint of step "
            f"{saved.step:,} is kept. Go on with `resume=True` and a lower `learning_rate`."
        ) from None
    return saved


def _progress(recipe: Recipe, step: int, seconds: float) -> float:
    by_steps = step / recipe.steps if recipe.steps else 0.0
    return max(by_steps, seconds / 60 / recipe.minutes if recipe.minutes else 0.0)


def _finish(
    learner: Learner,
    data: TrainingData,
    inventory: Inventory,
    lpips: Lpips | None,
    run: RunFolder,
    end: CheckpointInfo,
) -> TrainingResult:
    recipe, config, weights = learner.recipe, learner.network.config, learner.final_weights()
    name = recipe.name or run.path.resolve().name
    realism = _DEFAULT_REALISM * config.has_dial if recipe.realism is None else recipe.realism
    tokenizer = Tokenizer.of(StoredModel.of(name, config, weights), learner.device)
    tokenizer.precision = "fp32"  # since the figures are stored
    figures, pairs = validate(tokenizer, data.validation, lpips)
    training = {
        "recipe": end.recipe,
        "steps": end.step,
        "images": data.images,
        "held_out": data.held_out,
        "base_fingerprint": end.base_fingerprint,
    }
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


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that the step in hand ends and can be saved."""
    requested = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = [(number, signal.signal(number, lambda *_: requested.set())) for number in numbers]
    try:
        yield requested
    finally:
        for number, handler in before:
            signal.signal(number, handler)
