"""The steps of a run, with its log, validation, checkpoints and signals."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from vqtok.errors import VqtokError
from vqtok.runtime.progress import Estimate, Progress
from vqtok.training.acceleration import PLAIN_STEPS
from vqtok.training.checkpoint import CheckpointInfo, RunFolder
from vqtok.training.data import TrainingData
from vqtok.training.monitor import Entry, Monitor
from vqtok.training.recipe import Recipe
from vqtok.training.step import Learner, NonFiniteStep

_LOG_EVERY = 25
_VALIDATIONS = 10


class Hooks(NamedTuple):
    """Only the main rank calls them."""

    validate: Callable[[], Entry]
    on_progress: Progress
    on_log: list[Callable[[Entry], None]]
    on_warning: Callable[[str], None]


def run_steps(
    learner: Learner, data: TrainingData, run: RunFolder, saved: CheckpointInfo, hooks: Hooks
) -> CheckpointInfo:
    """From the checkpoint `saved` to the last one."""
    recipe, group, monitor = learner.recipe, learner.group, Monitor(learner.recipe)
    step, seconds, first = saved.step, saved.seconds, saved.step
    validations = _validations_due(recipe, step - step % _LOG_EVERY, seconds)

    def checkpoint() -> CheckpointInfo:
        state = learner.state()
        if not all(np.isfinite(values).all() for values in state.values()):
            raise NonFiniteStep
        info = saved.model_copy(update={"step": step, "seconds": seconds})
        group.run_on_main(lambda: run.save_checkpoint(info, state))
        return info

    def log(*, validating: bool) -> float:
        """Gives the seconds that validation took."""
        entry = monitor.entry(step, seconds, *learner.read_figures())
        paused = time.monotonic()
        entry |= group.run_on_main(hooks.validate) if validating else {}
        paused = time.monotonic() - paused
        if group.is_main:
            for on_log in hooks.on_log:
                on_log(entry)
            if warning := monitor.collapse_warning(entry):
                hooks.on_warning(warning)
        return paused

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
                    earlier, validations = validations, _validations_due(recipe, step, seconds)
                    began += log(validating=validations > earlier or progress >= 1)
                if group.is_main:
                    hooks.on_progress(step, _total_steps(recipe, step, progress))
                due = seconds - saved.seconds >= 60 * recipe.checkpoint_minutes
                if due or stopping or progress >= 1:
                    saved = checkpoint()
                if stopping and progress < 1:
                    raise VqtokError(
                        f"{run.path}: stopped at step {step:,}, with a checkpoint saved. "
                        "Run it again with `resume=True` to go on."
                    )
    except NonFiniteStep:
        raise VqtokError(
            f"{run.path}: the loss is not finite at step {step:,}. The checkpoint of step "
            f"{saved.step:,} is kept. Go on with `resume=True` and a lower `learning_rate`."
        ) from None
    return saved


def _progress(recipe: Recipe, step: int, seconds: float) -> float:
    by_steps = step / recipe.steps if recipe.steps else 0.0
    return min(1, max(by_steps, seconds / 60 / recipe.minutes if recipe.minutes else 0.0))


def _total_steps(recipe: Recipe, step: int, progress: float) -> int:
    if recipe.steps and not recipe.minutes:
        return recipe.steps
    return step if progress >= 1 else Estimate(step / progress if progress else step + 1)


def _validations_due(recipe: Recipe, step: int, seconds: float) -> int:
    """How many have fallen due so far. Each is done at the next entry of the log."""
    if recipe.validate_every:
        return step // recipe.validate_every
    return int(_progress(recipe, step, seconds) * _VALIDATIONS)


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
