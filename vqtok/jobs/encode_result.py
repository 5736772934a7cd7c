"""What an `encode` job reports."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vqtok.images.options import Filter, Size
from vqtok.sources.annotation import Annotation, caption_in
from vqtok.sources.labels import Label
from vqtok.sources.sample import Account


@dataclass
class AnnotationCounts:
    captioned: int = 0
    stored: Counter[str] = field(default_factory=Counter)
    labels: Counter[tuple[Label, str | None]] = field(default_factory=Counter)  # with the split

    def add(self, annotation: Annotation) -> None:
        texts, label, split = annotation
        if texts:
            self.captioned += bool(caption_in(texts))
            self.stored.update(key for key, text in texts.items() if text)
        self.labels[label, split] += 1

    def merge(self, other: "AnnotationCounts") -> None:
        self.captioned += other.captioned
        self.stored.update(other.stored)
        self.labels.update(other.labels)


@dataclass
class EncodeResult:
    """Token figures cover the unchanged images too. `psnr` is the mean of `measured` images."""

    output: Path | None = None  # None when several files were written beside their images
    model: str | None = None
    dry_run: bool = False
    images: int = 0
    encoded: int = 0
    unchanged: int = 0
    failed: list[str] = field(default_factory=list)
    failed_inputs: int = 0  # those of the failures that may hide any number of pictures
    passed_over: dict[str, int] = field(default_factory=dict)
    # What became of samples that were stored before.
    replaced: int = 0
    updated: int = 0
    renamed: int = 0
    orphaned: int = 0
    dropped: int = 0
    # What the inputs mean, and what was stored with the images.
    layout: list[str] = field(default_factory=list)
    layout_inferred: bool = False
    captioned: int = 0
    labelled: int = 0
    classes: list[str] = field(default_factory=list)
    splits: dict[str, int] = field(default_factory=dict)
    unlabelled_splits: list[str] = field(default_factory=list)
    stored: dict[str, int] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    field_files: int = 0
    without_row: int = 0
    picture_fields: dict[str, int] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list)  # of a dry run
    # The pictures and their tokens.
    multi_frame: int = 0
    size: Size | None = None
    filter: Filter | None = None
    views: int = 1
    seconds: float = 0.0
    tokens: int = 0
    codebook_size: int | None = None
    codes_used: int = 0
    bits_per_pixel: float | None = None
    psnr: float | None = None
    realism: float = 0.0
    measured: int = 0
    picture: dict[str, Any] | None = None  # for a single file: size, grid and frame

    def set_account(self, account: Account) -> None:
        self.passed_over = dict((+account.passed_over).most_common())
        self.left_out, self.unread = sorted(account.left_out), list(account.unread)
        self.notes, self.picture_fields = list(account.notes), dict(+account.picture_fields)
        self.field_files, self.without_row = account.field_files, account.without_row

    def set_annotations(self, counts: AnnotationCounts, classes: list[str]) -> None:
        splits, labelled = Counter[str | None](), Counter[str | None]()
        for (label, split), count in counts.labels.items():
            splits[split] += count
            labelled[split] += count * (label is not None)
        self.images, self.labelled, self.classes = splits.total(), labelled.total(), classes
        self.captioned, self.stored = counts.captioned, dict(counts.stored)
        self.splits = dict(sorted((split, n) for split, n in splits.items() if split and n))
        self.unlabelled_splits = [split for split in self.splits if not labelled[split]]
