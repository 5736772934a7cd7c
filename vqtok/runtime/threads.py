"""Inference threads: each runs its own batch or tile on a CPU, on a share of torch's threads.

Threads that share one batch meet after every operation. There they wait for whichever of them a
reading worker has pushed aside, and all but one sit out the search.
"""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from vqtok.runtime.tracing import is_exporting

_MOST_THREADS = 8  # each holds a batch's features, and needs Python's lock now and then
_NAME = "vqtok-inference"  # such a thread starts none of its own
_opening = threading.Lock()


def inference_threads(device: torch.device) -> int:
    """Only OpenMP lets each thread have a thread count of its own. A trace sees one thread."""
    if device.type != "cpu" or is_exporting() or not torch.backends.openmp.is_available():
        return 1
    threads = 1 if threading.current_thread().name.startswith(_NAME) else torch.get_num_threads()
    return threads // -(-threads // _MOST_THREADS)


@contextmanager
def inference_pool(count: int) -> Iterator[ThreadPoolExecutor]:
    everyone = threading.Barrier(count)

    def narrow(threads: int) -> None:
        torch.get_num_threads()  # a thread's first call takes the default, and would undo ours
        torch.set_num_threads(threads)
        # On Linux, waking for Python's lock then no longer pushes a reader off its core.
        with suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        everyone.wait()

    pool = ThreadPoolExecutor(count, _NAME)
    try:
        with _opening:
            threads = torch.get_num_threads()
            try:
                list(pool.map(narrow, [max(1, threads // count)] * count))
            finally:
                everyone.abort()
                torch.set_num_threads(threads)  # it is also the default of the host's next threads
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
