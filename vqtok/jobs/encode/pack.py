"""Making or updating a pack. One process, torchrun and --part take the same three steps."""

from contextlib import suppress

from vqtok.distributed import ProcessGroup
from vqtok.errors import VqtokError
from vqtok.jobs.encode.commit import Committed, commit
from vqtok.jobs.encode.encoder import Encoder
from vqtok.jobs.encode.manifest import Manifest, PackIndex
from vqtok.jobs.encode.model import ChosenModel
from vqtok.jobs.encode.naming import Stored, scan_inputs
from vqtok.jobs.encode.plan import PackFolder, Plan
from vqtok.jobs.encode.result import EncodeResult
from vqtok.jobs.encode.run import run
from vqtok.jobs.encode.settings import Settings
from vqtok.jobs.encode.units import Assignment
from vqtok.jobs.encode.writer import PackWriter
from vqtok.jobs.tally import Tally
from vqtok.storage.locations import Location
from vqtok.tokens.pack import Pack


def plan_pack(folder: Location, settings: Settings) -> tuple[Plan, PackWriter]:
    request, pack = settings.request, PackFolder(folder)
    model = ChosenModel(settings, folder, pack.index)
    record = model.record("pack")
    if pack.index:
        record.check_same(pack.index, folder)
        if not request.force:
            model.check_decoder(folder, pack.index)
    stored = Stored(
        folder, pack.index, not pack.committed, pack.stored_digest, lambda: _fields(pack)
    )
    sources = scan_inputs(settings.paths, settings.selection, stored, request)
    plan = Plan(pack, sources, request)
    recorded = {
        "places": sources.records,
        "selection": sources.latest,
        "shard_size": plan.shard_size,
    }
    wanted = PackIndex.model_validate(dict(record) | recorded)
    return plan, PackWriter(folder, wanted, model, exists=pack.index is not None)


def make_pack(
    folder: Location, settings: Settings, group: ProcessGroup, result: EncodeResult
) -> None:
    plan, writer = plan_pack(folder, settings)
    encoder, unopened = Encoder(settings, writer.model), Tally()

    def do(todo: list[Assignment]) -> tuple[list[Manifest], Tally]:
        return run(plan, todo, encoder, writer) if todo else ([], Tally())

    def take(outcomes: list[tuple[list[Manifest], Tally]]) -> None:
        for manifests, failures in outcomes:
            unopened.merge(failures)
            for manifest in manifests:
                plan.done[manifest.key][manifest.block] = manifest

    def finish() -> tuple[Tally, Committed]:
        if group.size > 1:  # the ranks may have seen different files
            take([do(plan.todo())])
        tally = plan.tally_of(plan.share if settings.request.part else None)
        tally.merge(unopened)
        if settings.request.part:
            return tally, Committed(tally.numbered_classes(plan.classes))
        if not (tally.images or tally.failed):
            raise plan.sources.scans[0].nothing_found(+tally.account.passed_over)
        return tally, commit(plan, writer, tally)

    group.barrier()  # every rank has judged the pack as it was
    take(group.run_on_each(lambda: do(plan.todo((group.rank, group.size)))))
    tally, committed = group.run_on_main(finish)
    result.set_inputs(plan.sources.scans, tally, committed.classes)
    result.set_tokens(writer.model, tally, group.all_gather(encoder.figures))
    result.renamed, result.orphaned, result.dropped = (
        committed.renamed,
        committed.kept,
        committed.dropped,
    )
    result.freed_bytes, result.prunable_bytes = committed.freed, committed.prunable


def _fields(pack: PackFolder) -> set[str]:
    if pack.index and not pack.index.records_inputs:
        with suppress(VqtokError):
            return {
                field for sample in Pack(pack.path, in_order=True) for field in sample.info.texts
            }
    return set(pack.index.fields if pack.index else ())
