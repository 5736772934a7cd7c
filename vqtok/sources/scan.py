"""All the inputs of a job as one ordered stream of samples, each with its meaning."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vqtok.errors import UsageError, VqtokError
from vqtok.sources import survey
from vqtok.sources.annotation import annotate
from vqtok.sources.entries import Entry
from vqtok.sources.folders import list_inputs
from vqtok.sources.inputs import input_names
from vqtok.sources.labels import of_split, split_named
from vqtok.sources.layout import Layout, check_splits
from vqtok.sources.names import INPUT_KINDS
from vqtok.sources.reader import Found, Reader, Visit
from vqtok.sources.sample import Account, Sample
from vqtok.sources.selection import Selection
from vqtok.workers import Workers

_MANY_FILES, _MANY_BYTES = 1000, 32 << 20


class Estimate(int):
    """A total that is not yet known exactly."""


class Scan:
    """Making one lists the inputs, joins their tables and settles their layout."""

    def __init__(
        self,
        paths: Sequence[Path],
        selection: Selection,
        output: Path | None = None,
        names: Sequence[str] | None = None,
        *,
        split: str | None = None,
        limit: int | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise UsageError("--limit must be at least 1.")
        self.paths, self.selection, self.account = paths, selection, Account()
        self.origin = ", ".join(map(str, paths[:3]))
        self._split, self._limit = split and split_named(split), limit
        names, has_meaning = names or input_names(paths), selection.reads != "pictures"
        listings = list(list_inputs(paths, names, output, with_fields=has_meaning))
        self._reader = reader = Reader(paths, listings, selection)
        weakref.finalize(self, reader.close)
        survey.join_tables(reader)
        reader.claim_named_files()
        self.is_inferred = has_meaning and selection.layout is None
        self.layout = Layout(selection.layout or ())
        if self.is_inferred:
            self.layout = survey.infer_layout(reader, names)
        self._checked_folders: set[str] = set()
        survey.check_options(reader, self.origin, self._with_meaning)
        if split:
            self._check_has_splits()
        self._sizes = {entry.place: _size(entry) for entry in reader.containers}
        self._container_bytes = sum(self._sizes.values())
        self._seen = self._counted = self._counted_bytes = 0

    def samples(self, pool: Workers | None = None, *, pictures: bool = True) -> Iterator[Sample]:
        """Reads the inputs afresh, and fills `account` with what else was there."""
        self.account = Account()
        self._seen = self._counted = self._counted_bytes = 0
        for sample in self._samples(Visit(self.account, pictures, None, pool, self._count)):
            self._seen += 1
            yield sample

    def again(self, *, pictures: bool = True) -> Iterator[Sample]:
        """The same samples, leaving `account` as it is."""
        return self._samples(Visit(Account(), pictures))

    def expected(self) -> int:
        """How many samples there are. Containers that are still to come are judged by size."""
        contained = self._counted * self._container_bytes // max(1, self._counted_bytes)
        total = max(self._seen, self._reader.loose + contained)
        if self._limit and self._limit <= total:
            return self._limit
        is_exact = self._counted_bytes == self._container_bytes and not self._split
        return total if is_exact else Estimate(total)

    def is_large(self) -> bool:
        is_large = self._reader.loose >= _MANY_FILES or self._container_bytes >= _MANY_BYTES
        return is_large and (self._limit or _MANY_FILES) >= _MANY_FILES

    def nothing_found(self, passed_over: Iterable[str]) -> VqtokError:
        filters = {"--split": self._split, "--min-size": self.selection.min_size}
        filters |= {"--image-field": self.selection.image_field}
        given = " and ".join(option for option, value in filters.items() if value)
        kinds = ", ".join(list(passed_over)[:6])
        return VqtokError(
            f"{self.origin}: no images found{f' (passed over: {kinds})' if kinds else ''}. "
            + (f"Check {given}." if given else f"Give {INPUT_KINDS}.")
        )

    def _check_has_splits(self) -> None:
        for found in self._reader.found(visit := Visit(Account())):
            with suppress(VqtokError):
                if annotate(self._with_meaning(found, visit.account), self.selection).split:
                    return
        raise UsageError(
            f"{self.origin}: has no splits. Say where they are with --layout or --table, or "
            "leave --split out."
        )

    def _count(self, container: Entry, samples: int) -> None:
        self._counted += samples
        self._counted_bytes += self._sizes.get(container.place, 0)

    def _samples(self, visit: Visit) -> Iterator[Sample]:
        for table in self._reader.tables.stated:
            self._reader.tables.count(table, visit.account)
        taken = 0
        for found in self._reader.found(visit):
            sample = self._with_meaning(found, visit.account)
            if not (self._split and sample.name) or self._is_in_split(sample, visit.account):
                yield sample
                taken += bool(sample.name)
                if taken == self._limit:
                    return

    def _with_meaning(self, found: Found, account: Account) -> Sample:
        sample, selection = found.sample, self.selection
        if not sample.name or selection.reads == "pictures":
            return sample
        _, label, split = self.layout.match(found.layout_path)
        # The first look does not see into every archive.
        folder = survey.folder_of(found.layout_path)
        if self.is_inferred and not sample.may_be_ours and folder not in self._checked_folders:
            check_splits(self.layout, folder)
            self._checked_folders.add(folder)
        own, tables = sample.own_row, self._reader.tables.over(found.table_path)
        if own:
            tables = self._reader.tables.stated
            if split and not selection.split_field:  # a shard's name outranks its own column
                sample = sample._replace(own_row=own._replace(split=None))
        if tables:
            try:
                sample = sample._replace(
                    joined_rows=self._reader.tables.rows(tables, found.table_path)
                )
            except UsageError:
                raise
            except VqtokError as error:
                return sample._replace(problem=str(error))
            if not sample.joined_rows:
                tables = [table for table in tables if table.origin != "above"]
                account.without_row += bool(tables)
        if self.is_inferred and (selection.label_field or any(t.columns.label for t in tables)):
            label = None  # where labels are stated, none is inferred
        return sample._replace(label=label, split=split) if label or split else sample

    def _is_in_split(self, sample: Sample, account: Account) -> bool:
        try:
            split = annotate(sample, self.selection).split
        except VqtokError:
            return True  # so that it is named
        # Beside samples that have a split, one without counts as training data.
        if (split or "train") == self._split:
            return True
        account.passed_over[of_split(split)] += 1
        return False


def _size(entry: Entry) -> int:
    with suppress(VqtokError):
        return entry.listing.size(entry.member)
    return 0
