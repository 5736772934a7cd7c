"""Overriding another library's process-wide settings for a while, from any number of threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

Change = Callable[[object, str, object], None]


class SettingsOverride:
    """Each caller changes what it must, and the last to leave puts everything back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._undo = ExitStack()

    @contextmanager
    def __call__(self, arrange: Callable[[Change], None]) -> Iterator[None]:
        """`arrange` gets a function like `setattr` to make its changes with."""
        try:
            with self._lock:
                self._callers += 1
                arrange(self._change)
            yield
        finally:
            with self._lock:
                self._callers -= 1
                if not self._callers:
                    self._undo.close()

    def _change(self, owner: object, name: str, value: object) -> None:
        if (before := getattr(owner, name)) != value:
            self._undo.callback(setattr, owner, name, before)
            setattr(owner, name, value)
