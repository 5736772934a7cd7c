"""Counts that add up over samples, units, parts and ranks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from vqtok.sources.annotation import Annotation
from vqtok.sources.labels import Label, number_classes
from vqtok.sources.read_ahead import ReadResult
from vqtok.sources.sample import Account, Sample
from vqtok.tokens.captions import caption_in
from vqtok.tokens.info import Encoded


@dataclass
class Tally:
    # captioned, tokens, pixels and multi_frame; and replaced and updated, of stored samples.
    counts: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)  # images, under "" if they have none
    labelled: Counter[str] = field(default_factory=Counter)  # by split
    stored: Counter[str] = field(default_factory=Counter)  # by field
    classes: dict[str, bool] = field(default_factory=dict)  # whether each is in the training split
    highest_label: int = -1  # of those that are numbers
    failed: dict[str, bool] = field(default_factory=dict)  # whether each may hide many pictures
    account: Account = field(default_factory=Account)

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> "Tally":
        whole = cls()
        for part in parts:
            whole.merge(part)
        return whole

    @property
    def images(self) -> int:
        return self.splits.total()

    def add_meaning(self, annotation: Annotation) -> None:
        texts, label, split = annotation
        self.splits[split or ""] += 1
        if texts:
            self.counts["captioned"] += bool(caption_in(texts))
            self.stored.update(key for key, text in texts.items() if text)
        if label is not None:
            self.labelled[split or ""] += 1
            self._add_label(label, split)

    def add(self, encoded: Encoded) -> None:
        grids, info = encoded
        self.add_meaning(Annotation(info.texts, info.label, info.split))
        self.counts["tokens"] += grids.size
        self.counts["pixels"] += len(grids) * info.width * info.height
        self.counts["multi_frame"] += info.source.frames > 1

    def add_failure(self, sample: Sample, problem: str) -> None:
        self.failed[problem] = not sample.place
        # A class keeps its number even if none of its pictures can be read.
        self._add_label(sample.label, sample.split)

    def add_unless_read(self, sample: Sample, read: ReadResult) -> None:
        if read.problem:
            self.add_failure(sample, read.problem)
        elif read.passed_over_as:
            self.account.passed_over[read.passed_over_as] += 1

    def merge(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.splits.update(other.splits)
        self.labelled.update(other.labelled)
        self.stored.update(other.stored)
        for name, is_trained in other.classes.items():
            self.classes[name] = is_trained or self.classes.get(name, False)
        self.highest_label = max(self.highest_label, other.highest_label)
        self.failed |= other.failed
        self.account.merge(other.account)

    def with_paths(self, old: str, new: str) -> "Tally":
        """A pack stores no path of the machine that made it."""

        def moved(texts: dict[str, Any]) -> dict[str, Any]:
            return {text.replace(old, new) if old else text: value for text, value in texts.items()}

        account = replace(
            self.account, unread=moved(self.account.unread), notes=moved(self.account.notes)
        )
        return replace(self, failed=moved(self.failed), account=account)

    def numbered_classes(self, earlier: tuple[str, ...] = ()) -> list[str]:
        declared = dict.fromkeys(earlier) | self.account.declared_classes
        return number_classes(declared, self.classes, self.highest_label)

    def _add_label(self, label: Label, split: str | None) -> None:
        if isinstance(label, str):
            self.classes[label] = split == "train" or self.classes.get(label, False)
        elif label is not None:
            self.highest_label = max(self.highest_label, label)
