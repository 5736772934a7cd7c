"""All the inputs of a job as one ordered stream of samples, each with its meaning."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise

from vqtok.errors import UsageError, VqtokError
from vqtok.sources import survey
from vqtok.sources.annotation import annotate
from vqtok.sources.entries import Entry
from vqtok.sources.folders import Prefixes, roots_of
from vqtok.sources.layout import Layout, check_splits
from vqtok.sources.names import INPUT_KINDS
from vqtok.sources.reader import Found, Reader, Visit
from vqtok.sources.sample import Account, Sample
from vqtok.sources.selection import Selection
from vqtok.sources.total import Total
from vqtok.storage.locations import Location
from vqtok.tokens.splits import of_split, split_named


class Scan:
    """Making one lists the inputs, joins their tables and settles their layout.

    `given` has the options of `selection` that do not come from an output's record.
    """

    def __init__(
        self,
        paths: Sequence[Location],
        selection: Selection,
        output: Location | None = None,
        *,
        prefixes: Prefixes | None = None,
        given: Selection | None = None,
        split: str | None = None,
    ) -> None:
        self.paths, self.selection, self._split = paths, selection, split and split_named(split)
        self.origin = ", ".join(map(str, paths[:3]))
        prefixes = prefixes or roots_of(paths).get
        self._reader = reader = Reader(paths, prefixes, selection, output)
        weakref.finalize(self, reader.close)
        survey.join_tables(reader)
        reader.claim_named_files()
        self.is_inferred = selection.reads != "pictures" and selection.layout is None
        self.layout = Layout(selection.layout or ())
        if self.is_inferred:
            inputs = [found.layout for path in paths if (found := prefixes(path)) and found.layout]
            self.layout = survey.infer_layout(reader, inputs)
        self._checked_folders: set[str] = set()
        survey.check_options(reader, given or selection, self.origin, self._with_meaning)
        if split:
            self._check_has_splits()

    def entries(self, account: Account) -> Iterator[Entry | Sample]:
        """The loose pictures and the containers, and a failure for what could not be listed."""
        return (e.sample if isinstance(e, Found) else e for e in self._reader.walk(account))

    def read(self, entry: Entry, visit: Visit, number: int = 0) -> Iterator[Sample]:
        """The samples of the job's `number`-th entry."""
        for found in self._reader.read(entry, visit):
            sample = self._with_meaning(found, visit.account)
            if not (self._split and sample.name) or self._is_in_split(sample, visit.account):
                yield sample._replace(position=(number, sample.position[1]))

    def samples(
        self, visit: Visit | None = None, rank: int = 0, ranks: int = 1
    ) -> Iterator[Sample]:
        """A rank takes every so-many-th picture, and its own stretch of each container."""
        visit = visit or Visit(Account(), reads_pictures=True)
        if ranks > 1:
            visit = visit._replace(
                is_partial=True,
                share=lambda n: range(-(-n * rank // ranks), -(-n * (rank + 1) // ranks)),
            )
        following = {this.place: then for this, then in pairwise(self._reader.containers)}
        for number, entry in enumerate(self.entries(Account() if rank else visit.account)):
            if isinstance(entry, Sample):
                yield entry._replace(position=(number, 0))
            elif entry.is_container:
                then = (
                    following.get(entry.place) if visit.reads_pictures and not visit.most else None
                )
                yield from self.read(entry, visit._replace(following=then), number)
            elif number % ranks == rank:
                yield from self.read(entry, visit, number)

    def first_samples(self, count: int) -> list[Sample]:
        visit = Visit(Account(), reads_pictures=True, most=survey.LOOK_MEMBERS)
        return list(islice((sample for sample in self.samples(visit) if sample.name), count))

    def total(self, ranks: int = 1, limit: int | None = None) -> Total:
        """Of one rank."""
        sizes = {e.place: e.listing.size(e.member) / ranks for e in self._reader.containers}
        return Total(-(-self._reader.loose // ranks), sizes, limit)

    def prefix_of(self, container: Entry) -> str:
        """Of its samples' names."""
        return self._reader.prefixes(container)[0]

    def context_of(self, entry: Entry) -> tuple[object, list[str]]:
        """Apart from its own bytes, all that decides what an entry's samples mean: the options, and
        the places of the tables. A folder's loose pictures share it.
        """
        listing, prefix = entry.listing, entry.listing.layout_prefix
        if entry.is_container:
            prefix = self._reader.prefixes(entry)[1]
        options = replace(self.selection.stated, layout=None, tables=None)
        rules = (options, self.selection.tables == (), self.is_inferred, listing.skips_ours)
        tables = [table.place for table in self._reader.tables.over(entry.place)]
        return (rules, prefix, self.layout.under(prefix)), tables

    def nothing_found(self, passed_over: Iterable[str]) -> VqtokError:
        filters = {"`split`": self._split, "`min_size`": self.selection.min_size}
        filters |= {"`image_field`": self.selection.image_field}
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
            f"{self.origin}: has no splits. Say where they are with `layout` or `tables`, or "
            "leave `split` out."
        )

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
