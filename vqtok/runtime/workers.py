"""Worker processes for reading and writing pictures, from loky.

Unlike multiprocessing's, they start without forking a threaded program or importing its main
script again, so a script needs no `__main__` guard.
"""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, Generic, NamedTuple, Self, TypeVar

from vqtok.devices import usable_cores
from vqtok.errors import UsageError, VqtokError
from vqtok.runtime.shared_memory import SharedBuffers, run_call

T = TypeVar("T")

# Processes take some tenths of a second to start, which a small job never repays.
_PATIENCE_SECONDS = 0.05
_MOST_WORKERS = 32  # one main process cannot take more from them
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc hands each picture's memory back, and the next one faults it in page by page.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
}


class Submitted(NamedTuple, Generic[T]):
    future: Future[Any]
    buffer: int | None = None


class Workers:
    """With `count` None, a thread does the work until `start_processes`, or until it is too slow.

    Then a process for each usable core takes over. A count of 0 keeps to the thread.
    """

    def __init__(self, count: int | None, preload: str) -> None:
        if count is not None and count < 0:
            raise UsageError("`workers` must be 0 or more.")
        if multiprocessing.current_process().daemon:  # as a DataLoader's are; it may start none
            count = 0
        self._count, self._preload = count, preload
        self._thread = ThreadPoolExecutor(1)
        self._processes: Any = None
        self._lifeline: tuple[Any, ...] = ()  # a pipe, which workers see close when we end
        # The processes' first task. It fails where a sandbox hides the buffers from them.
        self._trial: Future[Any] | None = None
        self._thread_goes_first = count is None
        self._buffers = SharedBuffers()
        self._waited = 0.0
        self._running: set[Future[Any]] = set()  # in the processes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._thread.shutdown(cancel_futures=True)
            wait(list(self._running))  # the few tasks in hand are short
            self._running.clear()
        finally:
            # After a second Ctrl-C some are left, and nothing waits for them.
            if self._processes:
                self._processes.shutdown(kill_workers=bool(self._running))
            self._buffers.close()
            for end in self._lifeline:
                end.close()

    @property
    def backlog(self) -> int:
        """How many tasks to keep submitted."""
        return 2 * (self._count or 1) + 2 if self.has_processes else 3

    @property
    def has_processes(self) -> bool:
        return self._trial is not None and (self._trial.done() or not self._thread_goes_first)

    def start_processes(self) -> None:
        """Start the processes now. The thread goes on until they are ready."""
        if self._count is None:
            self._count = min(cores, _MOST_WORKERS) if (cores := usable_cores()) > 1 else 0
            if self._count:
                self._start()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Submitted[T]:
        if self._waited > _PATIENCE_SECONDS:
            self.start_processes()
        if self._count and self._processes is None:
            self._start()
        if not self.has_processes:
            return Submitted(self._thread.submit(function, *arguments))
        try:
            by_buffer = bool(self._trial and self._trial.done() and not self._trial.exception())
            return self._send(function, *arguments, by_buffer=by_buffer)
        except BrokenExecutor as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return Submitted(failed)

    def result(self, task: Submitted[T], place: object) -> T:
        """`place` is the first file of the task."""
        began = time.monotonic()
        try:
            result = task.future.result()
        except BrokenExecutor as error:
            raise VqtokError(
                f"{place}: a worker process died at or soon after this file, perhaps for lack "
                "of memory. Run the command again, with fewer `workers`."
            ) from error
        self._waited += time.monotonic() - began
        return result if task.buffer is None else self._buffers.read_result(task.buffer, result)

    def _send(self, function: Callable[..., T], *arguments: Any, by_buffer: bool) -> Submitted[T]:
        buffer = self._buffers.write_call(function, *arguments) if by_buffer else None
        call = (function, *arguments) if buffer is None else (run_call, os.getpid(), buffer)
        self._running.add(future := self._processes.submit(*call))
        future.add_done_callback(self._running.discard)
        return Submitted(future, buffer)

    def _start(self) -> None:
        """Where the system has no room for processes, the thread does the work."""
        try:
            self._spawn()
        # The last two are loky's, when it has no semaphores or cannot open a pipe.
        except (OSError, NotImplementedError, UnboundLocalError):
            for process in multiprocessing.active_children():
                if process.name.startswith("Loky"):
                    process.terminate()
            self._count, self._processes = 0, None

    def _spawn(self) -> None:
        import loky

        self._lifeline = multiprocessing.Pipe(duplex=False)
        self._processes = loky.ProcessPoolExecutor(
            self._count,
            initializer=_prepare,
            initargs=(self._lifeline[0], self._preload),
            env=_ENVIRONMENT,
        )
        with _interrupts_held():
            self._trial = self._send(os.getpid, by_buffer=True).future


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Workers inherit the mask, which shields them from Ctrl-C until they can ignore it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _prepare(lifeline: Any, preload: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process to answer
    if hasattr(os, "nice"):
        os.nice(5)  # every result passes through the main process, so that goes first
    warnings.filterwarnings("ignore", module=r"PIL\.")
    threading.Thread(target=_end_with, args=(lifeline,), daemon=True).start()
    import_module(preload)


def _end_with(lifeline: Any) -> None:
    """A job that is killed cannot stop its workers."""
    with suppress(EOFError, OSError):
        lifeline.recv()
    os._exit(1)
