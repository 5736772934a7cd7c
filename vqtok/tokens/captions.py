"""Finding the captions among a stored sample's texts."""

import json
from contextlib import suppress

# In order of preference. kohya's scripts write .caption, and taggers .txt or .tags.
CAPTION_FILES = ("txt", "caption", "captions", "cap", "text", "tags")


def caption_in(texts: dict[str, str]) -> str:
    """Of stored texts. Before 0.3.0 a caption file was stored under its own extension."""
    for kind in CAPTION_FILES if texts else ():
        if kind in texts:
            return texts[kind]
        if named := [key for key in texts if key.endswith(f".{kind}")]:
            return texts[min(named)]
    return ""


def captions_in(texts: dict[str, str]) -> list[str]:
    first = caption_in(texts)
    with suppress(ValueError, LookupError, TypeError):
        if (several := json.loads(texts["captions"]))[0] == first and isinstance(several, list):
            return several
    return [first] if first else []
