"""The names of splits."""

SPLITS = ("train", "validation", "test")
# The words that Hugging Face's datasets library knows.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def split_named(word: str) -> str:
    """`val` and `val2017` both name the validation split. An unusual name is its own split."""
    return SPLIT_WORDS.get(word.lower().rstrip("-_. 0123456789"), word)


def of_split(split: str | None) -> str:
    """What a picture of a split that is not wanted is passed over as."""
    return f"picture of the split {split}" if split else "picture of no split"
