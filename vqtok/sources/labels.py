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
_ONLY_BESIDE_SPLITS = {"unlabeled", "unlabelled", "unsup", "extra", "holdout"}
# What pandas and spreadsheets write for a missing value.
_NO_VALUE = re.compile(r"|nan|NaN|N/A|n/a|<NA>|NULL|null|#N/A|#[A-Z/0]+[!?]")
_MERE_WRAPPERS = {"images", "image", "imgs", "img", "photos", "pictures", "data", "unknown"}
_MOST_SPLITS = 12
_MOST_NUMBERED_CLASSES = 1 << 20


def split_named(word: str) -> str | None:
    """`val` and `val2017` both name the validation split."""
    return _SPLIT_WORDS.get(word.lower().rstrip("-_ 0123456789"))


def split_in(name: str) -> str | None:
    """The one split that a name such as seg_train or train-00000-of-00004.parquet mentions."""
    splits = {split_named(word) for word in re.split(r"[-._ ]", name)} - {None}
    return splits.pop() if len(splits) == 1 else None


class Position(NamedTuple):
    """What the folders above a picture say about it."""

    split: str | None = None
    label: str | None = None
    settled: bool = False  # until then a deeper folder is the class, and this one only wraps it

    def inside(self, folder: str, siblings: Collection[str], has_pictures: bool) -> "Position":
        """`siblings` are the folders here that lead to pictures, `folder` among them."""
        if self.split is None and len(siblings) <= _MOST_SPLITS and _are_splits(siblings):
            return Position(
                split_in(folder) or folder, self.label if self.settled else None, self.settled
            )
        if self.settled:
            return self
        if len(siblings) < 2 and folder.lower() in _MERE_WRAPPERS:
            return self
        return Position(self.split, folder, has_pictures or len(siblings) > 1)

    def of_pictures(self, siblings: Collection[str]) -> "Position":
        """For the pictures that lie beside these folders. A wrapper's own have no class."""
        return self if self.settled or not siblings else Position(self.split)

    def of_container(self, file: str) -> "Position":
        """Its name may give its split. Class folders inside it come before those around it."""
        return Position(self.split or split_in(file), self.label)


def _are_splits(folders: Collection[str]) -> bool:
    """Among bus/ and car/, train/ is a class, and so are bullet train/ and test tube/."""
    folders = [folder for folder in folders if folder.lower() not in _ONLY_BESIDE_SPLITS]
    exact, loose = ({named(folder) for folder in folders} for named in (split_named, split_in))
    is_plain = None not in exact or len(exact) > 2
    return bool(folders) and (is_plain or (None not in loose and len(loose) > 1))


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
