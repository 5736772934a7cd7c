"""`encode --dry-run`: what the inputs mean and what a job would do, with nothing written."""

from collections import Counter
from itertools import islice
from pathlib import Path

from vqtok.errors import UsageError, VqtokError
from vqtok.jobs.encode.files import open_folder
from vqtok.jobs.encode.model import ChosenModel
from vqtok.jobs.encode.pack import plan_pack
from vqtok.jobs.encode.result import EncodeResult
from vqtok.jobs.encode.settings import Settings
from vqtok.jobs.tally import Tally
from vqtok.jobs.targets import EncodeTarget
from vqtok.sources.annotation import Annotation, annotate
from vqtok.sources.read_ahead import is_our_file, is_small
from vqtok.sources.reader import Visit
from vqtok.sources.sample import OUR_PICTURES, SMALL_PICTURES, Sample, load
from vqtok.sources.scan import Scan
from vqtok.tokens.captions import caption_in

_EXAMPLES, _EXAMPLES_OF_A_SPLIT = 9, 3


def preview(target: EncodeTarget, settings: Settings, result: EncodeResult) -> None:
    tally, shown, classes = Tally(), Counter[str | None](), tuple[str, ...]()
    if target.folder and target.layout == "pack":
        plan, writer = plan_pack(target.folder, settings)
        model = writer.model
        scans, classes = plan.sources.scans, plan.classes
        result.units, result.units_to_read = len(plan.units), len(plan.todo())
    elif isinstance(target.folder, Path):
        model, _, _, sources = open_folder(target.folder, target, settings, is_owner=False)
        scans = sources.scans
    else:
        model, scans = ChosenModel(settings, None, None), [Scan(settings.paths, settings.selection)]
    result.set_settings(model)
    for scan in scans:
        visit = Visit(tally.account, reads_pictures=bool(scan.selection.min_size))
        for sample in islice(scan.samples(visit), settings.request.limit):
            if not (annotation := _meaning(sample, scan, tally)):
                continue
            texts, label, split = annotation
            is_new = label is None or all(
                (e["label"], e["split"]) != (label, split) for e in result.examples
            )
            if is_new and shown[split] < _EXAMPLES_OF_A_SPLIT and shown.total() < _EXAMPLES:
                shown[split] += 1
                result.examples.append(
                    {
                        "name": sample.name,
                        "split": split,
                        "label": label,
                        "caption": caption_in(texts),
                    }
                )
            tally.add_meaning(annotation)
    if not (tally.images or tally.failed):
        raise scans[0].nothing_found(+tally.account.passed_over)
    result.set_inputs(scans, tally, tally.numbered_classes(classes))


def _meaning(sample: Sample, scan: Scan, tally: Tally) -> Annotation | None:
    selection = scan.selection
    try:
        if sample.problem:
            raise VqtokError(sample.problem)
        if is_our_file(sample):
            tally.account.passed_over[OUR_PICTURES] += 1
        elif selection.min_size and is_small(sample, load(sample.content, sample.place), selection):
            tally.account.passed_over[SMALL_PICTURES] += 1
        else:
            return annotate(sample, selection)
    except UsageError:
        raise
    except VqtokError as error:
        tally.add_failure(sample, str(error))
    return None
