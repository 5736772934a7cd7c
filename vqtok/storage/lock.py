"""One owner for an output folder."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from vqtok.distributed import SINGLE_PROCESS, ProcessGroup
from vqtok.errors import VqtokError
from vqtok.storage.atomic import writing
from vqtok.storage.locations import Location

LOCK_FILE = ".vqtok.lock"
# As on Lustre, on NFS without its lock daemon, and on Cray's DVS, whose 524 has no name.
_NO_LOCKS = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524}


@contextmanager
def owning(folder: Location, group: ProcessGroup = SINGLE_PROCESS) -> Iterator[None]:
    """Make and lock `folder`. The system drops the lock if the job is killed.

    Folders made here are removed again if they end up empty. A store has neither folders nor locks.
    """
    with ExitStack() as stack:
        if isinstance(folder, Path):
            group.run_on_main(lambda: stack.enter_context(_locked(folder)))
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    import filelock  # slow to import, and few commands need it

    made = list(takewhile(lambda path: not os.path.lexists(path), [folder, *folder.parents]))
    # A soft lock would outlive a job that was killed on another host.
    lock = filelock.FileLock(folder / LOCK_FILE, blocking=False, fallback_to_soft=False)
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise VqtokError(
                    f"{folder}: is in use by another vqtok job. Wait for it, or choose another "
                    "`output`."
                ) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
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
