"""The `on_progress` callback, which is the same for every job."""

from collections.abc import Callable

# It gets how much is done, and the total: in pictures, or for training in steps.
Progress = Callable[[int, int], None]


class Estimate(int):
    """A total that is not yet known exactly."""


def no_progress(done: int, total: int) -> None:
    pass
