"""One training run, from inputs to a saved model."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vqtok.devices import resolve_device
from vqtok.distributed import process_group
from vqtok.errors import UsageError, VqtokError
from vqtok.files.records import damaged
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import StoredModel
from vqtok.nn.ranks import rank, sum_over_ranks, wait_for_ranks, world_size
from vqtok.sources.scan import Inputs, PathLike, input_paths
from vqtok.stats.summary import Statistics, measure_image
from vqtok.tokenizer import Tokenizer, load
from vqtok.training.checkpoint import CheckpointInfo, RunFolder
from vqtok.training.data import TrainingData
from vqtok.training.monitor import Entry, Monitor
from vqtok.training.recipe import Recipe
from vqtok.training.step import Learner, NonFiniteStep

_LOG_EVERY = 25
_FREE_ON_RESUME = {"steps", "minutes", "checkpoint_minutes", "precision", "learning_rate"}


@dataclass(frozen=True)
class TrainingResult:
    model: Path
    fingerprint: str
    steps: int
    seconds: float
    validation: dict[str, Any]
    held_out: bool  # False if a lone image had to serve for validation too
    skipped: list[str]
    kept_model: Path | None  # where the run's earlier model now is


def train(
    inputs: Inputs,
    output: PathLike,
    recipe: Recipe | None = None,
    *,
    start_from: ModelSpec | None = None,
    resume: bool = False,
    force: bool = False,
    device: str = "auto",
    on_progress: Callable[[float, Entry], None] = lambda share, entry: None,
    on_warning: Callable[[str], None] = lambda message: None,
) -> TrainingResult | None:
    """Train a tokenizer into the folder `output`. Ranks other than the first return None."""
    recipe, paths, run = recipe or Recipe(), input_paths(inputs), RunFolder(Path(output))
    if run.path.resolve() in [path.resolve() for path in paths]:
        raise UsageError(f"{output}: is also an input. Give the run a folder of its own.")
    base = None if start_from is None else load(start_from, "cpu")
    if resume:
        saved, state = run.read_checkpoint()
        if base and base.fingerprint != saved.base_fingerprint:
            raise UsageError(f"{output}: was not started from {start_from}. Leave --from out.")
        recipe = _resumed_recipe(recipe, Recipe.of(saved.recipe, run.checkpoint), run)
    else:
        recipe = recipe.resolved(base.info.config if base else None)
        if not force:
            run.check_unused()
    config, target = recipe.architecture(), resolve_device(device)

    with process_group(target), torch.random.fork_rng(devices=[]):
        data = TrainingData(
            paths, recipe, config.stride, on_warning, exclude=run.path, rank=rank(),
            ranks=world_size(),
        )  # fmt: skip
        with closing(data):
            learner = Learner(recipe, target, base.network if base else None)
            settings = recipe.model_dump(exclude_none=True)
            settings |= {"crop_size": data.crop, "batch_size": data.batch_size}
            if resume:
                _restore(learner, saved, state, data, run)
                start = saved.model_copy(update={"recipe": settings})
            else:
                learner.start_codebook(data)
                start = CheckpointInfo(
                    recipe=settings,
                    data_signature=data.signature,
                    base_fingerprint=base.fingerprint if base else None,
                )
            wait_for_ranks()  # none may still be checking the folder when the first one writes
            end = _run_steps(learner, data, run, start, on_progress, on_warning)
        leads = rank() == 0
    return _finish(learner, data, run, end) if leads else None


def _run_steps(
    learner: Learner,
    data: TrainingData,
    run: RunFolder,
    saved: CheckpointInfo,
    on_progress: Callable[[float, Entry], None],
    on_warning: Callable[[str], None],
) -> CheckpointInfo:
    recipe, leads = learner.recipe, rank() == 0
    monitor = Monitor(recipe, learner.network.quantizer.size, learner.device)
    step, seconds = saved.step, saved.seconds

    def checkpoint() -> CheckpointInfo:
        state = learner.state()
        if not all(np.isfinite(values).all() for values in state.values()):
            raise NonFiniteStep
        info = saved.model_copy(update={"step": step, "seconds": seconds})
        if leads:
            run.save_checkpoint(info, state)
        return info

    data.batch(step)  # the first decoding of the images is not training time
    try:
        with _stop_requests() as stop:
            saved = checkpoint()
            if leads:
                run.rewind_log(step)
            began = time.monotonic() - seconds
            while (progress := _progress(recipe, step, seconds)) < 1:
                monitor.add(learner.step(data.batch(step), step, progress))
                step += 1
                # The first rank's clock and any rank's signal decide for all.
                shared = torch.tensor([(time.monotonic() - began) * leads, stop.is_set()])
                seconds, stopping = sum_over_ranks(shared.to(learner.device)).tolist()
                progress = _progress(recipe, step, seconds)
                if step % _LOG_EVERY == 0 or step == 1 or progress >= 1:
                    entry = monitor.entry(step, seconds)
                    if leads:
                        run.append_log(entry)
                        on_progress(min(progress, 1), entry)
                        if warning := monitor.collapse_warning(entry):
                            on_warning(warning)
                due = seconds - saved.seconds >= 60 * recipe.checkpoint_minutes
                if due or stopping or progress >= 1:
                    saved = checkpoint()
                if stopping and progress < 1:
                    wait_for_ranks()  # torchrun kills the first rank as soon as another exits
                    raise VqtokError(
                        f"{run.path}: stopped at step {step:,}, with a checkpoint saved. "
                        "Add --resume to the same command to go on."
                    )
    except NonFiniteStep:
        raise VqtokError(
            f"{run.path}: the loss is not finite at step {step + 1:,}. The checkpoint of step "
            f"{saved.step:,} is kept. Go on with --resume and a lower --learning-rate."
        ) from None
    return saved


def _progress(recipe: Recipe, step: int, seconds: float) -> float:
    by_steps = step / recipe.steps if recipe.steps else 0.0
    return max(by_steps, seconds / 60 / recipe.minutes if recipe.minutes else 0.0)


def _finish(
    learner: Learner, data: TrainingData, run: RunFolder, end: CheckpointInfo
) -> TrainingResult:
    name = learner.recipe.name or run.path.resolve().name
    config, weights = learner.network.config, learner.final_weights()
    tokenizer = Tokenizer(StoredModel.of(name, config, weights), learner.device)
    statistics = Statistics(tokenizer.info)
    pairs = []
    for image_name, pixels in data.validation:
        grid, decoded = tokenizer.round_trip(pixels)
        statistics.add(measure_image(image_name, pixels, grid, decoded), grid)
        pairs.append((pixels, decoded))
    validation = statistics.figures()
    training = {
        "recipe": end.recipe,
        "steps": end.step,
        "images": data.images,
        "held_out": data.held_out,
        "base_fingerprint": end.base_fingerprint,
    }
    kept = run.save_model(
        StoredModel.of(name, config, weights, validation=validation, training=training)
    )
    run.save_samples(pairs)
    return TrainingResult(
        model=run.model,
        fingerprint=tokenizer.fingerprint,
        steps=end.step,
        seconds=end.seconds,
        validation=validation,
        held_out=data.held_out,
        skipped=sorted(data.skipped.values()),
        kept_model=kept,
    )


def _resumed_recipe(asked: Recipe, saved: Recipe, run: RunFolder) -> Recipe:
    for key, value in asked.given().items():
        if key not in _FREE_ON_RESUME and value != getattr(saved, key):
            raise UsageError(
                f"{run.path}: was started with {key} = {getattr(saved, key)}, not {value}. "
                "Leave it out to resume, or start a new run."
            )
    return saved.override(**asked.given())


def _restore(
    learner: Learner,
    saved: CheckpointInfo,
    state: dict[str, np.ndarray],
    data: TrainingData,
    run: RunFolder,
) -> None:
    if saved.data_signature != data.signature:
        raise VqtokError(
            f"{run.path}: was started on other images. Give the same inputs to resume, or "
            "fine-tune its model on these with --from."
        )
    try:
        learner.restore(state)
    except (RuntimeError, IndexError, ValueError) as error:
        raise damaged(run.checkpoint, "its tensors do not fit its recipe") from error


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
