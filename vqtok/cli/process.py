"""Settings of the whole process, which only the command line may change: it has no host."""

import atexit
import gc
import os

from vqtok.devices import usable_cores


def tune_process() -> None:
    """Before torch loads, since it reads the environment only then."""
    # Its threads otherwise wait for each other by spinning for milliseconds, which makes small
    # steps some 30 times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # torch counts the machine's cores, whatever a container's quota is.
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if (cores := usable_cores()) < (seen or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    # Searching torch's objects for garbage, as it loads and at exit, is a fifth of a small job.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # glibc keeps up to twice the largest block that it has been given back, if that is under
    # 32 MiB. Then a pass need not fault its features in page by page.
    bytes(31 << 20)
