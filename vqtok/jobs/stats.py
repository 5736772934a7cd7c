"""Measuring models on images, or reading the figures of tokens, a model or a run."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

from vqtok.distributed import process_group
from vqtok.errors import UsageError, VqtokError
from vqtok.images.options import Filter, ReadOptions, Size
from vqtok.jobs.subject import subject_of
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import DEFAULT_MODEL, ModelSpec, TokenModels, find_model, info_of, name_of
from vqtok.models.file import Precision, check_realism, options_for, read_model
from vqtok.runtime.progress import Progress, no_progress
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Names, Selection, listed, table_places
from vqtok.stats.log import LOG_FILE, read_log
from vqtok.stats.measurement import Measurement, column_names
from vqtok.stats.summary import Statistics
from vqtok.stats.usage import CodebookUsage
from vqtok.storage.inputs import Inputs, as_list, input_names, input_paths
from vqtok.storage.locations import PathLike, identity, on_disk
from vqtok.tokens.collection import MODEL_FILE
from vqtok.tokens.file import check_values
from vqtok.tokens.stored import GridOptions, StoredTokens, find_tokens


def measure(
    inputs: Inputs = (),
    *,
    models: ModelSpec | Sequence[ModelSpec] = (),
    kind: Literal["images", "tokens"] | None = None,
    realism: float | Sequence[float] | None = None,
    precision: Precision = "auto",
    lpips: bool = False,
    save: PathLike | None = None,
    against: Inputs | None = None,
    shape: tuple[int, int] | None = None,
    offset: int = 0,
    size: Size | None = None,
    filter: Filter | None = None,
    buckets: bool = False,
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
    image_field: str | None = None,
    split: str | None = None,
    layout: Names | None = None,
    tables: Inputs | None = None,
    split_field: str | None = None,
    min_size: int | None = None,
    limit: int | None = None,
    force: bool = False,
    device: str = "auto",
    workers: int | None = None,
    distributed: bool = False,
    on_progress: Progress = no_progress,
) -> Measurement:
    """What `vqtok stats` does. With no inputs, the models' recorded validation figures."""
    realisms = [] if realism is None else as_list(realism)
    for value in realisms:
        check_realism(value)
    folders = list({identity(path): path for path in map(on_disk, as_list(against or []))}.values())
    options = ReadOptions(size, filter or "lanczos", background, frame, max_pixels, buckets)
    paths = input_paths(inputs)
    named = as_list(models)
    said = kind or ("tokens" if shape or offset else "images" if against else None)
    result = Measurement(said if said and paths else subject_of(paths), paths, options)
    selection = Selection(
        listed(layout),
        table_places(tables),
        image_field,
        split_field=split_field,
        min_size=min_size,
        reads="splits" if split else "pictures",
    )
    if not split and (layout or tables or split_field):
        raise UsageError("`layout`, `tables` and `split_field` tell stats the splits. Add `split`.")
    if limit is not None and (limit < 1 or distributed):
        raise UsageError("`limit` must be at least 1, and is for a trial in one process.")
    if result.subject in ("run", "model") and (split or limit):
        raise UsageError("`split` and `limit` choose among images or tokens. Give stats some.")
    chooses = image_field or layout or tables or split_field or min_size
    for_images = lpips or save or against or chooses or realisms or precision != "auto"
    if result.subject != "images" and (for_images or options != ReadOptions(max_pixels=max_pixels)):
        raise UsageError(
            f"{paths[0] if paths else 'stats'}: has no images, which options such as `size`, "
            "`realism` and `lpips` are for. Give images, or leave those out."
        )
    if against and (save or (realisms and not named)):
        raise UsageError("`against` scores pictures as they are. Leave `save` and `realism` out.")
    if result.subject == "tokens":
        _count_tokens(
            result, TokenModels(named), GridOptions(shape, offset, max_pixels, split), limit
        )
    elif result.subject == "run":
        for path, name in zip(map(on_disk, paths), input_names(paths), strict=True):
            result.logs[name] = read_log(path / LOG_FILE)
            if (path / MODEL_FILE).exists():
                result.recorded.append(read_model(path / MODEL_FILE).info)
    else:
        specs = named or ([] if against else [DEFAULT_MODEL])
        files = list(dict.fromkeys(map(find_model, specs)))
        if result.subject == "model":
            result.recorded = [read_model(f).info if isinstance(f, Path) else f.info for f in files]
        else:
            from vqtok.jobs.scoring import Scoring, score_images  # the other subjects need no torch

            result.options = options_for(list(map(info_of, files)), options, filter)
            scoring = Scoring(
                files,
                precision,
                realisms,
                lpips,
                folders,
                save,
                force,
                device,
                workers,
                limit,
                on_progress,
            )
            result.scan = Scan(paths, selection, scoring.folder, split=split)
            with process_group(distributed) as group:
                score_images(result, result.scan, scoring, group)
    if result.failed and not any(statistics.rows for statistics in result.measured):
        first, *rest = result.failed
        raise VqtokError(f"{first} (The other {len(rest):,} failed too.)" if rest else first)
    for name, statistics in zip(column_names(result.measured), result.measured, strict=True):
        statistics.model = statistics.model.model_copy(update={"name": name})
    return result


def _count_tokens(
    result: Measurement, models: TokenModels, options: GridOptions, limit: int | None
) -> None:
    groups: dict[str, Statistics] = {}  # by fingerprint
    bare: Statistics | None = None  # the group of the model that was named for bare grids
    passed_over: Counter[str] = Counter()
    failed: dict[str, None] = {}
    for stored in islice(find_tokens(result.inputs, options, passed_over), limit):
        if isinstance(stored, VqtokError):
            failed[str(stored)] = None
            continue
        statistics = groups.get(stored.origin.model.fingerprint) if stored.origin else bare
        if statistics is None:
            statistics = _statistics_for(stored, models)
            statistics = groups.setdefault(statistics.model.fingerprint, statistics)
            bare = bare if stored.origin else statistics
        assert statistics.usage and statistics.stride
        try:
            check_values(stored.place, stored.grids, len(statistics.usage.counts), options.offset)
        except VqtokError as error:
            failed[str(error)] = None
            continue
        size = stored.size(statistics.stride)
        if stored.origin:
            statistics.preprocessing.add(stored.origin.preprocessing)
            statistics.add(stored.name, size, stored.batch)
            continue
        for number, grid in enumerate(stored.batch):
            name = stored.name if stored.grids.ndim == 2 else f"{stored.name}/{number:06}"
            statistics.add(name, size, grid[None].astype("i8") - options.offset)
    result.measured = list(groups.values())
    result.failed, result.passed_over = list(failed), dict(passed_over)


def _statistics_for(stored: StoredTokens, models: TokenModels) -> Statistics:
    origin = stored.origin
    if not origin:
        model = models.model_for(stored)
        info = info_of(model)
        usage = CodebookUsage(info.config.codebook_size)
        return Statistics(name_of(info), info.config.stride, usage, source=model)
    try:
        source = models.model_for(stored)
    except VqtokError:
        if models.named:
            raise
        source = None  # tokens that describe themselves can be counted without their model
    return Statistics(
        origin.model, origin.stride, CodebookUsage(origin.codebook_size), source=source
    )
