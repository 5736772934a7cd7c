"""A copy of the run's log for TensorBoard."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from vqtok.storage.atomic import writing
from vqtok.training.monitor import Entry


@contextmanager
def tensorboard_log(folder: Path, step: int) -> Iterator[Callable[[Entry], None]]:
    """What an earlier job logged after `step` is hidden, since those steps run again."""
    from torch.utils.tensorboard import SummaryWriter

    with writing(folder):
        writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=10)

    def log(entry: Entry) -> None:
        for key, value in entry.items():
            if key != "step":
                name = key.removeprefix("validation_")
                section = "train" if name == key else "validation"
                writer.add_scalar(f"{section}/{name}", value, entry["step"])

    with closing(writer):
        yield log
