"""Files on the Hugging Face Hub, through its client and in its cache."""

import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from vqtok.errors import TryAgain, UsageError, cause_of, require_extra

_NOTABLE_BYTES = 1 << 20
log = logging.getLogger("vqtok")


def is_on_hub(spec: object) -> bool:
    """Data sets, and so packs, are read through fsspec like any other URL."""
    return str(spec).startswith("hf://") and not str(spec).startswith("hf://datasets/")


def fetch(url: str) -> Path | None:
    """hf://owner/name[@revision]/path. None if the repository has no such file."""
    repository, file, revision = _parts(url)
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        # Asked first and once, since the download itself would retry, and log each failure.
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file, revision=revision))
        held = hub.try_to_load_from_cache(repository, file, revision=found.commit_hash)
        if not isinstance(held, str):
            _check_cache(url, found.size or 0)
            if (found.size or 0) >= _NOTABLE_BYTES:
                log.warning("Downloading %s MB from %s.", f"{(found.size or 0) / 1e6:,.0f}", url)
        return Path(hub.hf_hub_download(repository, file, revision=revision))
    except errors.EntryNotFoundError as error:
        if not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        problem: Exception = error
    except Exception as error:  # of whichever HTTP library this version of the client uses
        problem = error
    if path := cached(url):
        return path
    if isinstance(problem, TryAgain):
        raise problem
    _check_cache(url, 0)
    raise TryAgain(
        f"{url}: cannot be fetched ({cause_of(problem):.120}). Check its name, the network, and "
        "that you have access to it."
    ) from None


def cached(url: str) -> Path | None:
    """The copy from an earlier download, found without the network."""
    repository, file, revision = _parts(url)
    import huggingface_hub as hub

    with suppress(OSError):
        return Path(hub.hf_hub_download(repository, file, revision=revision, local_files_only=True))
    return None


def _parts(url: str) -> tuple[str, str, str | None]:
    require_extra("hf", f"{url}: a model on the Hub", "huggingface_hub")
    owner, name, *rest = [*url.removeprefix("hf://").split("/"), ""]
    name, _, revision = name.partition("@")
    file = "/".join(filter(None, rest))
    if not (owner and name and file):
        raise UsageError(
            f"{url}: names no repository. Write hf://owner/name, or a path within that."
        )
    return f"{owner}/{name}", file, revision or None


def _check_cache(url: str, size: int) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        os.makedirs(HF_HUB_CACHE, exist_ok=True)
        tempfile.TemporaryFile(dir=HF_HUB_CACHE).close()
        if shutil.disk_usage(HF_HUB_CACHE).free < size:
            raise OSError(f"it has no room for {size / 1e6:,.0f} MB")
    except OSError as error:
        raise TryAgain(
            f"{HF_HUB_CACHE}: the cache folder cannot take {url} ({cause_of(error)}). Set "
            "HF_HUB_CACHE to a writable folder."
        ) from error
