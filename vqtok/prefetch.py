"""Reading ahead of the network on threads, in order and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_ITEMS = 512
_MOST_BYTES = 64 << 20


def worker_count() -> int:
    return max(1, min(8, (os.cpu_count() or 1) // 2))


def prefetch(
    read: Callable[[Item], Result], items: Iterable[Item], bytes_of: Callable[[Result], int]
) -> Generator[Result, None, None]:
    """`map(read, items)`. A result counts against the budget until the next one is asked for."""
    remaining = iter(items)
    queue: deque[Future[Result]] = deque()
    changed = threading.Condition()
    held, ended = 0, False

    def work() -> None:
        nonlocal held, ended
        while True:
            future: Future[Result] = Future()
            try:
                with changed:
                    while not ended and (len(queue) >= _MOST_ITEMS or held >= _MOST_BYTES):
                        changed.wait()
                    if ended:
                        return
                    queue.append(future)
                    changed.notify_all()
                    item = next(remaining)
                future.set_result(read(item))
                with changed:
                    held += bytes_of(future.result())
            except BaseException as error:  # StopIteration too: the consumer meets it in order
                future.set_exception(error)
                return

    for _ in range(worker_count()):
        threading.Thread(target=work, daemon=True).start()
    try:
        while True:
            with changed:
                changed.wait_for(lambda: queue)
                future = queue.popleft()
            if isinstance(future.exception(), StopIteration):
                return
            size = bytes_of(future.result())
            yield future.result()
            with changed:
                held -= size
                changed.notify_all()
    finally:
        with changed:
            ended = True
            changed.notify_all()
