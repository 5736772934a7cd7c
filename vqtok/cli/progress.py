"""Progress: a bar on a terminal, and elsewhere a plain line now and then."""

import time
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from vqtok.cli.output import notice, stderr
from vqtok.distributed import is_main_process
from vqtok.runtime.progress import Estimate

_LINE_SECONDS = 30.0
_BAR_SECONDS = 0.05  # thousands of images may pass in a second


class ProgressDisplay:
    """An `on_progress` callback. `note` is shown after the count."""

    def __init__(self, verb: str, unit: str = "images", *, quiet: bool) -> None:
        self.note = ""
        self._verb, self._unit = verb, unit
        self._is_shown = not quiet and is_main_process()
        self._bar = Progress(
            TextColumn(verb),
            BarColumn(None),
            TextColumn("{task.description}"),
            console=stderr,
            transient=True,
            disable=not (self._is_shown and stderr.is_terminal),
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None)
        self._shown_at = time.monotonic()
        self._first: tuple[float, int] | None = None

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:  # or rich would print an empty line
            self._bar.stop()

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        # The rate leaves out start-up, and whatever a resumed job had done before.
        began, before = self._first = self._first or (now, done)
        pause = _LINE_SECONDS if self._bar.disable else _BAR_SECONDS
        if not self._is_shown or now - self._shown_at < pause:
            return
        self._shown_at = now
        about = "about " if isinstance(total, Estimate) else ""
        parts = [f"{done:,} of {about}{total:,} {self._unit}", self.note]
        if done > before and now > began:
            rate = (done - before) / (now - began)
            parts += [f"{rate:,.1f}/s", f"{_duration((total - done) / rate)} left"]
        text = ", ".join(filter(None, parts))
        if self._bar.disable:
            notice(f"{self._verb} {text}")
        else:
            self._bar.update(self._task, completed=done, total=total, description=text)


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"
