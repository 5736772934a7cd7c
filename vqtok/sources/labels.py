"""Classes and splits, as folders and file names give them."""

import re
from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import NamedTuple

# A number, or the name of a class that is numbered once all are known.
Label = int | str | None

SPLITS = ("train", "validation", "test")
# The words that Hugging Face's datasets library knows.
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# What pandas and spreadsheets write for a missing value.
_NO_VALUE = re.compile(r"|nan|NaN|N/A|n/a|<NA>|NULL|null|#N/A|#[A-Z/0]+[!?]")
_MOST_NUMBERED_CLASSES = 1 << 20


def split_named(word: str) -> str | None:
    """`val` and `val2017` both name the validation split."""
    return _SPLIT_WORDS.get(word.lower().rstrip("-_ 0123456789"))


class Position(NamedTuple):
    """What the folders above a picture say about it."""

    split: str | None = None
    label: str | None = None
    settled: bool = False  # until then a deeper folder is the class, and this one only wraps it

    def inside(self, folder: str, siblings: Collection[str], has_pictures: bool) -> "Position":
        """`siblings` includes `folder`. Among bus/ and car/, train/ is a class."""
        if self.split is None and split_named(folder):
            splits = {split_named(name) for name in siblings}
            if None not in splits or len(splits) > 2:
                return self._replace(
                    split=split_named(folder), label=self.label if self.settled else None
                )
        if self.settled:
            return self
        return Position(self.split, folder, has_pictures or len(siblings) > 1)

    def of_container(self, file: str) -> "Position":
        """train-00000-of-00004.parquet names its split. Its classes are inside it."""
        splits = {split_named(word) for word in re.split(r"[-._ ]", file)} - {None}
        return Position(self.split or (splits.pop() if len(splits) == 1 else None))


def label_in(value: object) -> Label:
    """From a .cls file or a table's cell. Negative numbers and blanks mean no label."""
    text = "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()
    if re.fullmatch(r"[-+]?\d{1,18}(\.\d*)?([eE][-+]\d\d?)?", text):
        number = Decimal(text)
        if abs(number) < 2**62 and number == int(number):
            return int(number) if number >= 0 else None
    return None if _NO_VALUE.fullmatch(text) else text


def number_classes(
    declared: Iterable[str], found: Collection[tuple[Label, str | None]]
) -> list[str]:
    """Class names in label order, from the (label, split) pairs of a data set.

    Names that a table declares keep its order. The rest are sorted as torchvision's ImageFolder
    sorts them, the training split's first. One folder alone is no classification.
    """
    classes = list(declared)
    names = {label for label, _ in found if isinstance(label, str)}.difference(classes)
    if len(classes) + len(names) < 2:
        return classes
    if names:  # labels given as numbers keep them
        highest = max((label for label, _ in found if isinstance(label, int)), default=-1)
        classes += map(str, range(len(classes), min(highest + 1, _MOST_NUMBERED_CLASSES)))
    trained = {label for label, split in found if split == "train"}
    return classes + sorted(names, key=lambda name: (name not in trained, name))
