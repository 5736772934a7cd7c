"""What a job takes from its inputs, and what it is told about their meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vqtok.errors import UsageError
from vqtok.storage.inputs import Inputs, as_list
from vqtok.storage.locations import expanded

Names = str | Sequence[str]


@dataclass(frozen=True)
class Selection:
    """A field is a table's column, a file beside a picture, or a key of the picture's JSON.

    An option is None until it is given, so that a rerun can take it from the output.
    """

    layout: tuple[str, ...] | None = None
    tables: tuple[str, ...] | None = None
    image_field: str | None = None
    caption_field: str | None = None
    label_field: str | None = None
    split_field: str | None = None
    fields: tuple[str, ...] | None = None
    store_json: bool | None = None
    min_size: int | None = None
    # The layout that an earlier job on the same output inferred.
    inferred: tuple[str, ...] = ()
    infers_classes: bool = True
    # The fields of an output from before options were recorded. None for any other.
    inherited: tuple[str, ...] | None = None
    reads: Literal["pictures", "splits", "all"] = "all"

    def __post_init__(self) -> None:
        if (self.min_size or 0) < 0:
            raise UsageError("`min_size` must be 0 or more.")

    def over(self, recorded: "Selection") -> "Selection":
        """These options, and an output's for those that were not given."""
        given = {key: value for key, value in vars(self).items() if value is not None}
        return replace(replace(recorded, **given), inferred=recorded.inferred)

    @property
    def stated(self) -> "Selection":
        """Without what was inferred."""
        return replace(self, inferred=(), infers_classes=True)

    @property
    def stored_fields(self) -> tuple[str, ...]:
        fields = self.inherited if self.fields is None else self.fields
        return (*(fields or ()), *(["json"] if self.store_json else []))

    def named_fields(self) -> dict[str, str]:
        """Each field that was asked for, with the option that names it."""
        named = {field: "`fields`" for field in self.fields or () if field != "all"}
        roles = {"caption": self.caption_field, "label": self.label_field}
        roles |= {"split": self.split_field}
        return named | {field: f"`{role}_field`" for role, field in roles.items() if field}


def table_places(tables: Inputs | None) -> tuple[str, ...] | None:
    """With no secret left in any URL."""
    found = listed(tables)
    return found and tuple(str(path) for table in found for path in expanded(table))


def listed(names: Names | Inputs | None, separator: str | None = None) -> tuple[str, ...] | None:
    """A repeatable option's values. The word none gives an empty list."""
    if names is None:
        return None
    values = list(map(str, as_list(names)))
    if separator:
        values = [part.strip() for value in values for part in value.split(separator)]
    found = tuple(dict.fromkeys(filter(None, values)))
    if "none" in found and len(found) > 1:
        raise UsageError(f"{', '.join(found)}: none cannot go with other values. Give it alone.")
    return () if found == ("none",) else found
