"""Files on the Hugging Face Hub, through its client and in its cache."""

import logging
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
    require_extra("hf", f"{url}: a model on the Hub", "huggingface_hub")
    import huggingface_hub as hub
    from huggingface_hub import errors

    owner, name, *rest = [*url.removeprefix("hf://").split("/"), ""]
    name, _, revision = name.partition("@")
    repository, file = f"{owner}/{name}", "/".join(filter(None, rest))
    if not (owner and name and file):
        raise UsageError(
            f"{url}: names no repository. Write hf://owner/name, or a path within that."
        )

    def download(*, offline: bool) -> Path:
        return Path(
            hub.hf_hub_download(
                repository, file, revision=revision or None, local_files_only=offline
            )
        )

    try:
        # Asked first and once, since the download itself would retry, and log each failure.
        found = hub.get_hf_file_metadata(
            hub.hf_hub_url(repository, file, revision=revision or None)
        )
        cached = hub.try_to_load_from_cache(repository, file, revision=found.commit_hash)
        if not isinstance(cached, str) and (found.size or 0) >= _NOTABLE_BYTES:
            log.warning("Downloading %s MB from %s.", f"{(found.size or 0) / 1e6:,.0f}", url)
        return download(offline=False)
    except errors.EntryNotFoundError as error:
        if not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        problem: Exception = error
    except Exception as error:  # of whichever HTTP library this version of the client uses
        problem = error
    with suppress(OSError):
        return download(offline=True)
    raise TryAgain(
        f"{url}: cannot be fetched ({cause_of(problem):.120}). Check its name, the network, and "
        "that you have access to it."
    ) from None
