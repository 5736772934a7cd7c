"""Giving tokens their name, captions, label and split, beside what was stored before."""

from collections.abc import Container

from vqtok.jobs.tally import Tally
from vqtok.sources.annotation import Annotation
from vqtok.sources.selection import Selection
from vqtok.tokens.captions import caption_in
from vqtok.tokens.info import Encoded, TokenInfo


def described(
    tokens: Encoded,
    name: str,
    annotation: Annotation,
    old: TokenInfo | None,
    selection: Selection,
    classes: Container[str] | None = None,
) -> Encoded:
    """`classes` are a pack's. 0.2.0 stored a lone folder's name as a label, but not as a class."""
    texts, label, split = annotation
    # An output from before options were recorded keeps whatever no option now states.
    if old and selection.inherited is not None:
        if not (caption_in(texts) or selection.caption_field) and caption_in(old.texts):
            texts = texts | {"txt": caption_in(old.texts)}
        is_class = classes is None or not isinstance(old.label, str) or old.label in classes
        if label is None and is_class and selection.layout is None and not selection.label_field:
            label = old.label
        if selection.layout is None and not selection.split_field:
            split = old.split or split
    update: dict[str, object] = {"texts": texts, "label": label, "split": split}
    if name != tokens.name:
        update["source"] = tokens.info.source.model_copy(update={"name": name})
    return Encoded(tokens.grids, tokens.info.model_copy(update=update))


def count_change(old: TokenInfo | None, new: TokenInfo, tally: Tally) -> None:
    if old and old.source.sha256 != new.source.sha256:
        tally.counts["replaced"] += 1
    elif old and (old.texts, old.label, old.split) != (new.texts, new.label, new.split):
        tally.counts["updated"] += 1
