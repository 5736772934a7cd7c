"""The one way that pictures take through a job: sources, reading, network, and out in order."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from vqtok.distributed import ALONE, Team
from vqtok.images.options import ReadOptions
from vqtok.jobs.batching import Start, in_batches
from vqtok.models.tiled import Pass
from vqtok.sources.reading import Order, Reading, read_ahead, reading_workers
from vqtok.sources.sample import Account
from vqtok.sources.scan import Scan
from vqtok.tokens.output import Output

Result = TypeVar("Result")
Read = tuple[Order, Reading]
Progress = Callable[[int, int], None]


class Outcome(NamedTuple):
    failed: list[str]
    failed_inputs: int  # those of the failures that may hide any number of pictures
    account: Account


@dataclass
class Pipeline:
    """It accounts for every sample: each is handed on, failed, or passed over."""

    scan: Scan
    options: ReadOptions
    workers: int | None
    on_progress: Progress
    team: Team = ALONE
    failed: dict[int, str] = field(default_factory=dict)
    _passed_over: Counter[str] = field(default_factory=Counter)
    _failed_inputs: int = 0

    def run(
        self, network: Start[Read, Result], limits: Pass, output: Output | None = None
    ) -> Iterator[tuple[Order, Reading, Result | None]]:
        """This rank's samples. One that failed, or that `output` holds, has no result."""
        output = output or Output()
        with reading_workers(self.workers) as pool:
            if self.scan.is_large():
                pool.hurry()
            orders = (
                Order(number, sample, output.held(sample.name))
                for number, sample in enumerate(self.scan.samples(pool))
                if output.is_mine(number, self.team)
            )
            reads = read_ahead(orders, self.options, self.scan.selection, pool)
            results = in_batches(reads, _shape_of, network, limits)
            for (order, reading), result in results:
                if reading.problem:
                    self.failed[order.number] = reading.problem
                    self._failed_inputs += not order.sample.place
                if reading.passed_over_as:
                    self._passed_over[reading.passed_over_as] += 1
                else:
                    yield order, reading, result
                reading.picture = None
                self.on_progress(order.number + 1, self.scan.expected())

    def outcome(self) -> Outcome:
        """Over all ranks, what every job reports about its inputs."""
        parts = self.team.gather((self.failed, self._failed_inputs, self._passed_over))
        failed = sorted(pair for failures, _, _ in parts for pair in failures.items())
        passed_over = sum((counts for _, _, counts in parts), +self.scan.account.passed_over)
        return Outcome(
            [message for _, message in failed],
            sum(count for _, count, _ in parts),
            replace(self.scan.account, passed_over=passed_over),
        )


def _shape_of(read: Read) -> tuple[tuple[int, ...], int] | None:
    picture = read[1].picture
    return (picture.views.shape, picture.views.size // 3) if picture else None
