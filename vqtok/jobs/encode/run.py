"""Run: from units to shards and manifests. It needs no lock, and doing a unit twice is harmless."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from vqtok.errors import VqtokError
from vqtok.jobs.encode.encoder import Encoder
from vqtok.jobs.encode.manifest import Manifest
from vqtok.jobs.encode.meaning import count_change, described
from vqtok.jobs.encode.plan import Plan
from vqtok.jobs.encode.units import Assignment
from vqtok.jobs.encode.writer import PackWriter
from vqtok.jobs.tally import Tally
from vqtok.runtime.workers import Workers
from vqtok.sources.read_ahead import ReadResult
from vqtok.sources.reader import Visit
from vqtok.sources.sample import Account, Sample
from vqtok.sources.total import Total
from vqtok.tokens.collection import ShardEntry
from vqtok.tokens.info import Encoded
from vqtok.tokens.shard import Packed


@dataclass
class _Block:
    assignment: Assignment
    number: int = 0
    count: int = 1  # of its unit's blocks
    tally: Tally = field(default_factory=Tally)
    try_again: bool = False
    samples: list[Packed] = field(default_factory=list)
    shards: list[ShardEntry] = field(default_factory=list)


def run(
    plan: Plan, todo: Sequence[Assignment], encoder: Encoder, writer: PackWriter
) -> tuple[list[Manifest], Tally]:
    """The manifests that it wrote, and the failures of containers that gave none."""
    loose = sum(len(one.unit.entries) for one in todo if not one.unit.is_container)
    sizes = {
        u.entries[0].place: u.size * (stop - start) for u, start, stop in todo if u.is_container
    }
    total = Total(loose, sizes, plan.request.limit)
    reader, manifests = _BlockReader(plan, total), list[Manifest]()

    def finish_blocks(count: int) -> None:
        manifests.extend(
            _finish(block, plan, writer) for block in reader.blocks[len(manifests) : count]
        )

    for scan, group in groupby(todo, lambda one: one.unit.scan):
        held = (lambda name: ()) if plan.request.force else plan.stored.held
        samples = partial(reader.samples, list(group))
        for sample, read, made in encoder.run(samples, scan.selection, total, held):
            finish_blocks(sample.position[0])
            block = reader.blocks[sample.position[0]]
            block.try_again |= read.try_again
            if packed := _sample_to_store(sample, read, made, block, plan):
                block.samples.append(packed)
                block.tally.add(packed.encoded)
                encoder.count(packed.encoded, is_new=made is not None)
            if len(block.samples) == 2 * plan.shard_size and block.assignment.unit.is_container:
                _flush(block, writer)  # a member or a row may hold any number of pictures
    finish_blocks(len(reader.blocks))
    return manifests, reader.unopened


class _BlockReader:
    """It runs well ahead of the network. A sample's position starts with its block's number."""

    def __init__(self, plan: Plan, total: Total) -> None:
        self._plan, self._total, self._room = plan, total, plan.request.limit or math.inf
        self.blocks: list[_Block] = []
        self.unopened = Tally()

    def samples(self, assignments: list[Assignment], pool: Workers) -> Iterator[Sample]:
        for this, then in zip(assignments, [*assignments[1:], None], strict=True):
            is_next_whole = (
                then is not None and then.unit.is_container and not self._is_partial(then)
            )
            visit = Visit(
                Account(),
                reads_pictures=True,
                is_partial=self._is_partial(this),
                following=then.unit.entries[0] if then and is_next_whole else None,
                pool=pool,
                on_open=self._total.add,
            )
            yield from self._read(this, visit) if self._room else ()

    def _is_partial(self, assignment: Assignment) -> bool:
        return assignment.stop - assignment.start < 1 or bool(
            self._plan.done.get(assignment.unit.key)
        )

    def _read(self, assignment: Assignment, visit: Visit) -> Iterator[Sample]:
        unit, size, first = assignment.unit, self._plan.shard_size, len(self.blocks)
        done = self._plan.done.get(unit.key, {})
        waiting = [] if done else [_Block(assignment)]

        def share(count: int) -> set[int]:
            blocks = max(1, math.ceil(count / size))
            numbers = [number for number in assignment.blocks(blocks) if number not in done]
            waiting[:] = [_Block(assignment, number, blocks) for number in numbers]
            return {row for n in numbers for row in range(n * size, min(count, (n + 1) * size))}

        def close_block() -> None:
            if len(self.blocks) > first:
                self.blocks[-1].tally.account.merge(visit.account.take())

        visit = visit._replace(share=share)
        for sample in (one for entry in unit.entries for one in unit.scan.read(entry, visit)):
            if not sample.place:
                # What it has given is kept, and what it has not is left for another run.
                has_begun = len(self.blocks) > first
                (self.blocks[-1].tally if has_begun else self.unopened).add_failure(
                    sample, sample.problem
                )
                for block in self.blocks[first:][-1:]:
                    block.try_again = True
                waiting.clear()
                continue
            while waiting and (
                len(self.blocks) == first or waiting[0].number * size <= sample.position[1]
            ):
                close_block()
                self.blocks.append(waiting.pop(0))
            if len(self.blocks) > first:
                yield sample._replace(position=(len(self.blocks) - 1, sample.position[1]))
            self._room -= bool(sample.name)
            if not self._room:
                waiting.clear()
                break
        self.blocks += waiting
        close_block()


def _sample_to_store(
    sample: Sample, read: ReadResult, made: Encoded | None, block: _Block, plan: Plan
) -> Packed | None:
    old = plan.stored.named(sample.name)
    block.tally.add_unless_read(sample, read)
    if read.passed_over_as:
        return None
    if read.problem:
        return old  # whatever is stored for it stays
    is_same = old is not None and old.encoded.info.source.sha256 == read.digest
    if old and not (is_same or plan.request.force or plan.sources.is_own(sample)):
        raise VqtokError(
            f"{plan.pack.path}: was made from other inputs, and holds another picture under the "
            f"name of {sample.place}. Pass `force=True` to replace it, or choose another `output`."
        )
    copy = old if is_same else plan.stored.with_digest(read.digest)
    tokens = made or (copy and copy.encoded)
    assert tokens
    before, scan = old and old.encoded.info, block.assignment.unit.scan
    encoded = described(tokens, sample.name, read.annotation, before, scan.selection, plan.classes)
    count_change(before, encoded.info, block.tally)
    # A stored sample keeps its split, also when its picture has been moved or replaced.
    earlier = copy or old
    return Packed(encoded, earlier.split_hash) if earlier else Packed.new(encoded)


def _flush(block: _Block, writer: PackWriter) -> None:
    if block.samples:
        block.shards.append(writer.write_shard(block.samples))
        block.samples = []


def _finish(block: _Block, plan: Plan, writer: PackWriter) -> Manifest:
    unit = block.assignment.unit
    _flush(block, writer)
    manifest = Manifest(
        key=unit.key,
        block=block.number,
        blocks=block.count,
        names=unit.names,
        shards=tuple(block.shards),
        tally=block.tally.with_paths(unit.folder, "\0"),
        try_again=block.try_again,
        is_forced=plan.request.force,
        share=unit.size / block.count / plan.open_bytes,
    )
    writer.write_manifest(manifest)
    return manifest
