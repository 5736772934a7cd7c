"""Measuring models on images, or reading the figures of tokens, a model or a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vqtok.errors import UsageError, VqtokError
from vqtok.images.read import Picture, ReadOptions
from vqtok.jobs.subject import Subject, subject_of
from vqtok.limits import MAX_PIXELS
from vqtok.models.catalog import (
    DEFAULT_MODEL,
    MODEL_FILE,
    ModelSpec,
    TokenModels,
    find_model,
    name_of,
)
from vqtok.models.file import ModelInfo, read_model, read_model_info
from vqtok.prefetch import prefetch
from vqtok.sources.sample import ImageSource
from vqtok.sources.scan import Inputs, count_images, find_images, input_paths
from vqtok.stats.log import LOG_FILE, read_log
from vqtok.stats.summary import Statistics, grid_row, measure_image
from vqtok.tokens.file import ModelName, check_values
from vqtok.tokens.stored import find_tokens

_ALWAYS_PRESENT = (
    *("images", "tokens", "codebook_size", "codes_used", "utilization", "perplexity"),
    *("bits_per_pixel", "mse", "psnr", "ssim", "ms_ssim"),
)


@dataclass
class Measurement:
    subject: Subject
    inputs: list[Path]
    options: ReadOptions
    measured: list[Statistics] = field(default_factory=list)  # one for each model
    recorded: list[ModelInfo] = field(default_factory=list)  # with their validation figures
    log: list[dict[str, float]] = field(default_factory=list)
    multi_frame: int = 0
    failed: list[str] = field(default_factory=list)

    def by_model(self) -> list[dict[str, Any]]:
        measured = [(s.model, s.stride, s.figures()) for s in self.measured]
        names = _told_apart([name_of(info) for info in self.recorded])
        recorded = [
            (name, info.config.stride, info.validation)
            for name, info in zip(names, self.recorded, strict=True)
        ]
        return [
            {"model": model.name, "fingerprint": model.fingerprint, "stride": stride}
            | dict.fromkeys(_ALWAYS_PRESENT)
            | figures
            for model, stride, figures in (*measured, *recorded)
        ]

    def figures(self) -> dict[str, Any]:
        """What `stats --json` prints. Several models are never pooled: see `models`."""
        models = self.by_model()
        headline = models[0] if len(models) == 1 else dict.fromkeys(_ALWAYS_PRESENT)
        extras = {"models": models, "multi_frame": self.multi_frame, "failed": self.failed}
        return {"subject": self.subject, **headline, **extras} | (
            {"log": self.log} if self.log else {}
        )


def measure(
    inputs: Inputs = (),
    *,
    models: ModelSpec | Sequence[ModelSpec] = (),
    kind: Literal["images", "tokens"] | None = None,
    shape: tuple[int, int] | None = None,
    size: int | None = None,
    background: str = "white",
    frame: int = 1,
    max_pixels: int = MAX_PIXELS,
    device: str = "auto",
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Measurement:
    """What `vqtok stats` does. With no inputs, the models' recorded validation figures."""
    paths = input_paths(inputs)
    named = [models] if isinstance(models, str) or not isinstance(models, Sequence) else models
    subject = (kind or ("tokens" if shape else None) if paths else None) or subject_of(paths)
    result = Measurement(subject, paths, ReadOptions(size, background, frame, max_pixels))
    if subject != "images" and result.options != ReadOptions(max_pixels=max_pixels):
        raise UsageError("--size, --background and --frame apply to images only. Leave them out.")
    if subject == "tokens":
        _count_tokens(result, TokenModels(named), shape)
    elif subject == "run":
        result.log = read_log(paths[0] / LOG_FILE)
        if (paths[0] / MODEL_FILE).exists():
            result.recorded = [read_model(paths[0] / MODEL_FILE).info]
    else:
        files = list(dict.fromkeys(find_model(spec) for spec in named or [DEFAULT_MODEL]))
        if subject == "model":
            result.recorded = [read_model(file).info for file in files]
        else:
            _measure_images(result, files, device, on_progress)
    if result.failed and not any(statistics.rows for statistics in result.measured):
        others = len(result.failed) - 1
        raise VqtokError(result.failed[0] + bool(others) * f" The other {others:,} failed too.")
    names = _told_apart([statistics.model for statistics in result.measured])
    for name, statistics in zip(names, result.measured, strict=True):
        statistics.model = name
    return result


def _told_apart(models: list[ModelName]) -> list[ModelName]:
    """Runs in different folders often share a name; theirs get the fingerprint as well."""
    names = [model.name for model in models]
    return [
        ModelName(name=str(model), fingerprint=model.fingerprint)
        if names.count(model.name) > 1
        else model
        for model in models
    ]


def _measure_images(
    result: Measurement, files: list[Path], device: str, on_progress: Callable[[int, int], None]
) -> None:
    from vqtok.tokenizer import load  # the other subjects need no torch

    def read(source: ImageSource) -> tuple[str, Picture] | str:
        try:
            return source.name, source.picture(result.options)
        except VqtokError as error:
            return str(error)

    total = count_images(result.inputs)
    tokenizers = [load(file, device) for file in files]
    result.measured = [Statistics(tokenizer.info, tokenizer.path) for tokenizer in tokenizers]
    items = prefetch(
        read, find_images(result.inputs), lambda r: 0 if isinstance(r, str) else r[1].pixels.nbytes
    )
    for done, item in enumerate(items, 1):
        if isinstance(item, str):
            result.failed.append(item)
            continue
        name, picture = item
        result.multi_frame += picture.frames > 1
        for tokenizer, statistics in zip(tokenizers, result.measured, strict=True):
            grid, decoded = tokenizer.round_trip(picture.pixels)
            statistics.add(measure_image(name, picture.pixels, grid, decoded), grid)
        on_progress(done, total)


def _count_tokens(result: Measurement, models: TokenModels, shape: tuple[int, int] | None) -> None:
    groups: dict[str, Statistics] = {}
    for stored in find_tokens(result.inputs, shape, result.options.max_pixels):
        if isinstance(stored, VqtokError):
            result.failed.append(str(stored))
            continue
        info = stored.info
        try:
            path = models.path_for(stored)
        except VqtokError:
            if not info or models.named:
                raise
            path = None  # tokens that describe themselves can be counted without their model
        model = info or read_model_info(models.path_for(stored))
        key = model.fingerprint if isinstance(model, ModelInfo) else model.model.fingerprint
        if key not in groups:
            groups[key] = Statistics(model, path)
        statistics = groups[key]
        try:
            check_values(stored.label, stored.grids, len(statistics.usage.counts))
        except VqtokError as error:
            result.failed.append(str(error))
            continue
        height, width = (side * statistics.stride for side in stored.grids.shape[-2:])
        if info:
            width, height = info.width, info.height
        for number, tokens in enumerate(stored.samples()):
            name = stored.name if stored.grids.ndim == 2 else f"{stored.name}/{number:06}"
            statistics.add(grid_row(name, width, height, tokens.grid), tokens.grid)
    result.measured = list(groups.values())
