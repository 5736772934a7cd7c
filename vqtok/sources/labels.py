"""The values of labels, and the numbering of classes."""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

# A number, or the name of a class that is numbered once all are known.
Label = int | str | None

# What pandas and spreadsheets write for a missing value.
_NO_VALUE = re.compile(r"|nan|NaN|N/A|n/a|<NA>|NULL|null|#N/A|#[A-Z/0]+[!?]")
_MOST_NUMBERED_CLASSES = 1 << 20


def label_in(value: object) -> Label:
    """From a .cls file or a table's cell. Negative numbers and blanks mean no label."""
    text = "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()
    if re.fullmatch(r"[-+]?\d{1,18}(\.\d*)?([eE][-+]\d\d?)?", text):
        number = Decimal(text)
        if abs(number) < 2**62 and number == int(number):
            return int(number) if number >= 0 else None
    return None if _NO_VALUE.fullmatch(text) else text


def number_classes(declared: Iterable[str], found: Mapping[str, bool], highest: int) -> list[str]:
    """Class names in label order. `found` says of each whether the training split has it.

    The `declared` ones keep their order, and labels up to the `highest` that was given as a number
    keep theirs. The rest are sorted as torchvision's ImageFolder sorts them, the training split's
    first.
    """
    classes = list(declared)
    if names := found.keys() - set(classes):
        classes += map(str, range(len(classes), min(highest + 1, _MOST_NUMBERED_CLASSES)))
    return classes + sorted(names, key=lambda name: (not found[name], name))
