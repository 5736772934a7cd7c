"""What `stats` found, and its JSON document."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vqtok.images.options import ReadOptions
from vqtok.models.catalog import name_of
from vqtok.models.file import ModelInfo
from vqtok.sources.scan import Scan
from vqtok.stats.counterparts import Counterparts
from vqtok.stats.summary import QUALITY_FIGURES, Statistics
from vqtok.storage.locations import Location
from vqtok.tokens.info import ModelName

Subject = Literal["images", "tokens", "run", "model"]
Log = list[dict[str, float]]

_ALWAYS_PRESENT = (
    *("images", "tokens", "codebook_size", "codes_used", "utilization", "perplexity"),
    *("bits_per_pixel", *QUALITY_FIGURES, "realism", "size", "filter"),
)


@dataclass
class Measurement:
    subject: Subject
    inputs: list[Location]
    options: ReadOptions
    measured: list[Statistics] = field(default_factory=list)  # one for each model
    recorded: list[ModelInfo] = field(default_factory=list)  # with their validation figures
    logs: dict[str, Log] = field(default_factory=dict)  # by run
    multi_frame: int = 0
    failed: list[str] = field(default_factory=list)
    failed_inputs: int = 0  # those of the failures that may hide any number of pictures
    passed_over: dict[str, int] = field(default_factory=dict)
    picture_fields: dict[str, int] = field(default_factory=dict)
    saved: list[Path] = field(default_factory=list)  # the folders that `save` filled
    replaced: int = 0
    # For the report to find its examples again.
    scan: Scan | None = None
    counterparts: dict[str, Counterparts] = field(default_factory=dict)  # by name

    @property
    def log(self) -> Log:
        """A single run's."""
        return next(iter(self.logs.values())) if len(self.logs) == 1 else []

    def by_model(self) -> list[dict[str, Any]]:
        measured: list[tuple[ModelName, int | None, dict[str, Any]]] = [
            (s.model, s.stride, s.figures() | s.resizing() | _code_counts(s)) for s in self.measured
        ]
        names = told_apart([name_of(info) for info in self.recorded])
        recorded: list[tuple[ModelName, int | None, dict[str, Any]]] = [
            (name, info.config.stride, info.validation)
            for name, info in zip(names, self.recorded, strict=True)
        ]
        return [
            {"model": model.name, "fingerprint": model.fingerprint or None, "stride": stride}
            | dict.fromkeys(_ALWAYS_PRESENT)
            | figures
            for model, stride, figures in [*measured, *recorded]
        ]

    def figures(self) -> dict[str, Any]:
        """What `stats --json` prints. Several models are never pooled: see `models`."""
        models, size = self.by_model(), self.options.size
        resizing = {"size": size, "filter": self.options.filter if size else None}
        headline = models[0] if len(models) == 1 else dict.fromkeys(_ALWAYS_PRESENT) | resizing
        kept = ("multi_frame", "failed", "passed_over", "picture_fields", "replaced")
        return (
            {"subject": self.subject, **headline, "models": models}
            | {key: getattr(self, key) for key in kept}
            | {"saved": list(map(str, self.saved))}
            | ({"log": self.log} if self.log else {})
            | ({"logs": self.logs} if len(self.logs) > 1 else {})
        )


def column_names(measured: list[Statistics]) -> list[str]:
    """A model that was measured at several realisms has a column for each."""
    distinct = list(dict.fromkeys(statistics.model for statistics in measured))
    names = {model: told.name for model, told in zip(distinct, told_apart(distinct), strict=True)}
    realisms = {model: {s.realism for s in measured if s.model == model} for model in distinct}
    return [
        f"{names[s.model]} at realism {s.realism:g}"
        if len(realisms[s.model]) > 1
        else names[s.model]
        for s in measured
    ]


def told_apart(models: list[ModelName]) -> list[ModelName]:
    """Runs often share a name. Theirs get the fingerprint, or else a hash of the weights."""
    names, labels = [model.name for model in models], list(map(str, models))

    def label(model: ModelName) -> str:
        if labels.count(str(model)) > 1:
            return f"{model.name} (weights {(model.weights or 'stock')[:12]})"
        return str(model) if names.count(model.name) > 1 else model.name

    return [model.model_copy(update={"name": label(model)}) for model in models]


def _code_counts(statistics: Statistics) -> dict[str, list[int] | None]:
    return {"code_counts": statistics.usage.counts.tolist() if statistics.usage else None}
