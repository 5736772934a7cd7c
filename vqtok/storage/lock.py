"""One owner for an output folder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from vqtok.distributed import ALONE, Team
from vqtok.errors import VqtokError
from vqtok.storage.atomic import writing

LOCK_FILE = ".vqtok.lock"


@contextmanager
def owning(folder: Path, team: Team = ALONE) -> Iterator[None]:
    """Make and lock `folder`. The system drops the lock if the job is killed.

    Folders made here are removed again if they end up empty.
    """
    with ExitStack() as stack:
        team.first(lambda: stack.enter_context(_locked(folder)))
        yield


def settled(path: str | os.PathLike[str]) -> Path:
    """`new/../old` is `old`, whether or not `new` exists."""
    path = Path(path)
    return Path(os.path.realpath(path)) if ".." in path.parts and not path.exists() else path


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import filelock  # slow to import, and few commands need it

    made = list(takewhile(lambda path: not os.path.lexists(path), [folder, *folder.parents]))
    lock = filelock.FileLock(folder / LOCK_FILE, blocking=False)
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise VqtokError(
                    f"{folder}: is in use by another vqtok job. Wait for it, or choose another -o."
                ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # while it is still ours; filelock ignores an unlinked file
                os.unlink(folder / LOCK_FILE)
            lock.release()
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()
