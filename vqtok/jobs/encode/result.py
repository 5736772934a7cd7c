"""What an `encode` job reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vqtok.images.options import Filter, Size
from vqtok.jobs.encode.encoder import Figures
from vqtok.jobs.encode.model import ChosenModel
from vqtok.jobs.tally import Tally
from vqtok.sources.scan import Scan
from vqtok.stats.summary import bits_per_pixel
from vqtok.storage.locations import Location


@dataclass
class EncodeResult:
    """Token figures cover the unchanged images too. `psnr` is the mean of `measured` images."""

    output: Location | None = None  # None when several files were written beside their images
    model: str | None = None
    dry_run: bool = False
    part: tuple[int, int] | None = (
        None  # then the figures are its own, and the pack is not finished
    )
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
    freed_bytes: int = 0
    prunable_bytes: int = 0  # in replaced shards, which --prune would remove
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
    # A dry run's.
    examples: list[dict[str, Any]] = field(default_factory=list)
    units: int | None = None
    units_to_read: int | None = None
    # The pictures and their tokens.
    multi_frame: int = 0
    size: Size | None = None
    filter: Filter | None = None
    precision: str = "fp32"
    views: int = 1
    seconds: float = 0.0
    tokens: int = 0
    codebook_size: int | None = None
    codes_used: int | None = None  # unknown if some of a pack was skipped unread
    bits_per_pixel: float | None = None
    psnr: float | None = None
    realism: float = 0.0
    measured: int = 0
    picture: dict[str, Any] | None = None  # for a single file: size, grid and frame

    def set_inputs(self, scans: Sequence[Scan], tally: Tally, classes: list[str]) -> None:
        self.layout = list(dict.fromkeys(p for scan in scans for p in scan.layout.patterns))
        self.layout_inferred = all(scan.is_inferred for scan in scans)
        self.images, self.classes, self.stored = tally.images, classes, dict(tally.stored)
        self.failed, self.failed_inputs = list(tally.failed), sum(tally.failed.values())
        self.captioned, self.labelled = tally.counts["captioned"], tally.labelled.total()
        self.splits = {split: count for split, count in sorted(tally.splits.items()) if split}
        self.unlabelled_splits = [split for split in self.splits if not tally.labelled[split]]
        account = tally.account
        self.passed_over = dict((+account.passed_over).most_common())
        self.left_out, self.unread = sorted(account.left_out), list(account.unread)
        self.notes, self.picture_fields = list(account.notes), dict(+account.picture_fields)
        self.field_files, self.without_row = account.field_files, account.without_row

    def set_settings(self, model: ChosenModel) -> None:
        self.precision = model.preprocessing.precision
        self.filter = model.options.filter if self.size else None

    def set_tokens(self, chosen: ChosenModel, tally: Tally, ranks: Sequence[Figures]) -> None:
        self.set_settings(chosen)
        model = chosen.info
        counts, size = tally.counts, model.config.codebook_size
        self.model, self.codebook_size, self.realism = model.name, size, model.realism
        self.encoded = min(tally.images, sum(rank.encoded for rank in ranks))
        self.unchanged = tally.images - self.encoded
        self.replaced, self.updated = counts["replaced"], counts["updated"]
        self.tokens, self.multi_frame = counts["tokens"], counts["multi_frame"]
        self.bits_per_pixel = bits_per_pixel(self.tokens, size, counts["pixels"])
        usage = np.sum([rank.usage.counts for rank in ranks], 0)
        self.codes_used = int(np.count_nonzero(usage)) if usage.sum() >= self.tokens else None
        self.measured = sum(rank.measured for rank in ranks)
        self.psnr = sum(rank.psnr_sum for rank in ranks) / self.measured if self.measured else None
