"""Which of a table's columns is the picture, the caption and the label. Never by a guess."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from vqtok.errors import UsageError
from vqtok.sources.fields import text_of
from vqtok.sources.labels import Label, label_in, split_named
from vqtok.sources.sample import Selection

# Each role's usual names, and then looser ones.
_CAPTIONS = (r"txt|text|captions?|prompt", r".*(caption|prompt|description|sentence).*|.*_text")
_LABELS = (r"labels?|cls|class", r".*_label|class_(id|name)|category")


class Row(NamedTuple):
    fields: dict[str, str]
    label: Label
    split: str | None


class Columns(NamedTuple):
    caption: str | None
    label: str | None

    @classmethod
    def choose(
        cls, place: str, names: Collection[str], selection: Selection, classed: Sequence[str] = ()
    ) -> "Columns":
        """`classed` are the columns that declare class names."""
        captions, labels = named_like(names, _CAPTIONS), classed or named_like(names, _LABELS)
        return cls(
            one_of(place, "caption", captions, selection.caption_field, names),
            one_of(place, "label", labels, selection.label_field, names),
        )

    def row(self, cells: Mapping[str, Any]) -> Row:
        """The caption goes under `txt`, and the other cells under their columns' names."""
        fields = {
            "original.txt" if name == "txt" else name: text
            for name, value in cells.items()
            if (name != self.caption or isinstance(value, list)) and (text := text_of(value))
        }
        if caption := text_of(cells.get(self.caption or ""), first=True):
            fields["txt"] = caption
        label = cells.get(self.label or "")
        is_single = not isinstance(label, list | dict)
        split = fields.get("split", "")
        return Row(
            fields, label_in(label) if is_single else None, split_named(split) or split or None
        )


def one_of(
    place: str, role: str, candidates: Sequence[str], chosen: str | None, names: Collection[str]
) -> str | None:
    if chosen is not None:
        if found := [name for name in names if spelled(name) == spelled(chosen)]:
            return chosen if chosen in found else found[0]
        raise UsageError(
            f"{place}: has no {role} column '{chosen}', only {', '.join(names)}. "
            f"Correct --{role}-field."
        )
    if len(candidates) > 1:
        raise UsageError(
            f"{place}: the {role} could be in {' or '.join(candidates)}. "
            f"Say which, as in --{role}-field {candidates[0]}."
        )
    return candidates[0] if candidates else None


def spelled(name: str) -> str:
    """As a program would name the column that a person headed 'File Name'."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def named_like(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, spelled(name))]:
            return found
    return []
