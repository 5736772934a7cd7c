"""Token files, folders and packs to pictures. Everything is checked before anything is written."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np

from vqtok.distributed import ProcessGroup, process_group
from vqtok.errors import UsageError, VqtokError
from vqtok.images.sheet import draw_sheet, sheet_size
from vqtok.images.write import Stamp, check_picture_format, write_picture
from vqtok.jobs.decode_plan import Action, DecodePlan, DecodeTask
from vqtok.jobs.saving import Saver
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import ModelSpec
from vqtok.models.file import Precision, check_realism
from vqtok.runtime.batching import BatchLimits, concatenated, in_batches
from vqtok.runtime.progress import Progress, no_progress
from vqtok.storage.atomic import remove_partial_files
from vqtok.storage.inputs import Inputs, input_paths
from vqtok.storage.locations import PathLike
from vqtok.storage.lock import owning
from vqtok.tokens.stored import GridOptions


@dataclass(frozen=True)
class DecodeResult:
    output: Path | None  # None when several pictures were written beside their tokens
    models: list[str]
    realism: float | None  # None if the models had different defaults
    realisms: dict[str, float]  # by model
    precisions: dict[str, str]  # likewise: fp32, bf16 or fp16
    images: int
    decoded: int
    unchanged: int
    replaced: int
    seconds: float
    size: tuple[int, int] | None  # (width, height) of a single picture or a sheet
    failed: list[str]
    passed_over: dict[str, int]


@dataclass
class _Done:
    images: int = 0
    decoded: int = 0
    replaced: int = 0
    picture: tuple[Path, tuple[int, int]] | None = None


def decode_files(
    inputs: Inputs,
    output: PathLike | None = None,
    *,
    model: ModelSpec | None = None,
    precision: Precision = "auto",
    realism: float | None = None,
    format: str | None = None,
    shape: tuple[int, int] | None = None,
    offset: int = 0,
    sheet: bool = False,
    split: str | None = None,
    limit: int | None = None,
    max_pixels: int = MAX_PIXELS,
    force: bool = False,
    device: str = "auto",
    workers: int | None = None,
    distributed: bool = False,
    on_progress: Progress = no_progress,
) -> DecodeResult:
    """What `vqtok decode` does. With no `model`, tokens find theirs by fingerprint."""
    check_realism(realism)
    if limit is not None and limit < 1:
        raise UsageError("`limit` must be at least 1.")
    options = GridOptions(shape and (shape[0], shape[1]), offset, max_pixels, split)
    began, paths = time.monotonic(), input_paths(inputs)
    plan = DecodePlan(
        paths, options, model, precision, realism, device, limit, output, format, sheet=sheet
    )
    folder = plan.target.folder
    with process_group(distributed) as group, owning(folder, group) if folder else nullcontext():
        if sheet:
            done = group.run_on_main(lambda: _write_sheet(plan, on_progress, force=force))
        else:
            done = _write_each(plan, group, workers, on_progress, force=force)
    failed = list(plan.failed)
    if not done.decoded and not done.images and len(failed) == 1:
        raise VqtokError(failed[0])
    realisms = {decoder.info.name: decoder.realism for decoder in plan.decoders.values()}
    return DecodeResult(
        output=done.picture[0] if done.picture else folder,
        models=sorted(realisms),
        realism=min(realisms.values()) if len(set(realisms.values())) == 1 else None,
        realisms=realisms,
        precisions={d.info.name: d.precision for d in plan.decoders.values()},
        images=done.images,
        decoded=done.decoded,
        unchanged=done.images - done.decoded,
        replaced=done.replaced,
        seconds=time.monotonic() - began,
        size=done.picture[1] if done.picture else None,
        failed=failed,
        passed_over=dict(plan.passed_over),
    )


def _write_each(
    plan: DecodePlan,
    group: ProcessGroup,
    workers: int | None,
    on_progress: Progress,
    *,
    force: bool,
) -> _Done:
    actions, last, folders = bytearray(), None, set()
    for last in plan.tasks():
        actions.append(plan.action_for(last, force=force))
        folders.add(last.path.parent)
    for folder in folders if plan.target.folder and group.is_main else ():
        remove_partial_files(folder)
    group.barrier()  # every rank has judged the output as it was
    total = len(actions) - actions.count(Action.SKIP)

    def write_mine() -> list[str]:
        todo = (pair for pair in zip(plan.tasks(), actions, strict=False) if pair[1])
        mine = islice(todo, group.rank, None, group.size)
        with Saver(workers) as saver:
            for number, ((task, action), pixels) in enumerate(_decoded(plan, mine), 1):
                saver.save(task.path, pixels, task.stamp, replace=action == Action.REPLACE)
                del pixels
                on_progress(min(total, number * group.size), total)
        return saver.failed

    unwritten = (
        [message for part in group.run_on_each(write_mine) for message in part] if total else []
    )
    plan.failed.update(dict.fromkeys(unwritten))
    is_single = last and len(actions) == 1 and not plan.target.folder
    return _Done(
        len(actions) - len(unwritten),
        total - len(unwritten),
        actions.count(Action.REPLACE),
        (last.path, last.size) if last and is_single else None,
    )


def _write_sheet(plan: DecodePlan, on_progress: Progress, *, force: bool) -> _Done:
    tasks: list[DecodeTask] = []
    width = height = 0
    for task in plan.tasks():
        tasks.append(task)
        width, height = max(width, task.size[0]), max(height, task.size[1])
        size = sheet_size(len(tasks), width, height)
        if size[0] * size[1] > plan.options.max_pixels:
            raise VqtokError(
                f"{task.path}: a sheet of all these would be over the limit of "
                f"{plan.options.max_pixels:,} pixels. Draw fewer, as with `limit=64`."
            )
    if not tasks:
        return _Done()
    path = tasks[0].path
    check_picture_format(path, *size)
    replace = plan.action_for(tasks[0], force=force) == Action.REPLACE

    def pictures() -> Iterator[np.ndarray]:
        for number, (_, pixels) in enumerate(_decoded(plan, ((t, 0) for t in tasks)), 1):
            on_progress(number, len(tasks))
            yield pixels

    write_picture(path, draw_sheet(pictures(), len(tasks), width, height), Stamp(), replace=replace)
    return _Done(len(tasks), len(tasks), replace, (path, size))


def _decoded(
    plan: DecodePlan, tasks: Iterable[tuple[DecodeTask, int]]
) -> Iterator[tuple[tuple[DecodeTask, int], np.ndarray]]:
    def shape_of(pair: tuple[DecodeTask, int]) -> tuple[object, int]:
        task = pair[0]
        return (task.decoder.tokenizer, task.size), task.size[0] * task.size[1]

    def start(batch: list[tuple[DecodeTask, int]]) -> Callable[[], Sequence[np.ndarray]]:
        decoder, size = batch[0][0].decoder, batch[0][0].size
        grids = concatenated([task.grid[None] for task, _ in batch])
        return lambda: list(decoder.tokenizer.decode_grids(grids, *size, decoder.realism))

    smallest = BatchLimits.least([decoder.tokenizer.limits() for decoder in plan.decoders.values()])
    return cast(Any, in_batches(tasks, shape_of, start, smallest))
