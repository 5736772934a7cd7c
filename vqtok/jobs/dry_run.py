"""`encode --dry-run`: what the inputs mean, with no picture decoded and nothing written."""

from collections import Counter

from vqtok.errors import UsageError, VqtokError
from vqtok.images.write import is_named_as_ours, read_stamp
from vqtok.jobs.encode_result import AnnotationCounts, EncodeResult
from vqtok.sources.annotation import annotate, caption_in
from vqtok.sources.labels import number_classes
from vqtok.sources.reading import is_small
from vqtok.sources.sample import OUR_PICTURES, SMALL_PICTURES, load
from vqtok.sources.scan import Scan

_EXAMPLES, _EXAMPLES_OF_A_SPLIT = 9, 3


def preview(scan: Scan, result: EncodeResult) -> None:
    counts, shown, selection = AnnotationCounts(), Counter[str | None](), scan.selection
    for sample in scan.samples(pictures=bool(selection.min_size)):
        try:
            if sample.problem:
                raise VqtokError(sample.problem)
            if sample.may_be_ours and (is_named_as_ours(sample.place) or read_stamp(sample.place)):
                scan.account.passed_over[OUR_PICTURES] += 1
                continue
            if selection.min_size and is_small(
                sample, load(sample.content, sample.place), selection
            ):
                scan.account.passed_over[SMALL_PICTURES] += 1
                continue
            texts, label, split = annotation = annotate(sample, selection)
        except UsageError:
            raise
        except VqtokError as error:
            result.failed.append(str(error))
            result.failed_inputs += not sample.place
            continue
        is_new = label is None or (label, split) not in counts.labels
        if is_new and shown[split] < _EXAMPLES_OF_A_SPLIT and shown.total() < _EXAMPLES:
            shown[split] += 1
            result.examples.append(
                {"name": sample.name, "split": split, "label": label, "caption": caption_in(texts)}
            )
        counts.add(annotation)
    result.set_account(scan.account)
    result.set_annotations(counts, number_classes(scan.account.declared_classes, counts.labels))
    if not (result.images or result.failed):
        raise scan.nothing_found(result.passed_over)
