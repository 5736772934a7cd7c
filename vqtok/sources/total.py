"""How many samples a job has, while its containers are still being opened."""

from vqtok.runtime.progress import Estimate

_MANY_FILES, _MANY_BYTES = 1000, 32 << 20


class Total:
    def __init__(self, loose: int, sizes: dict[str, float], limit: int | None = None) -> None:
        """`sizes` has the bytes that the job will read of each container."""
        self._loose, self._unopened, self._limit = loose, dict(sizes), limit
        self._bytes, self._opened_bytes, self._contained = sum(sizes.values()), 0.0, 0

    @property
    def is_large(self) -> bool:
        is_large = self._loose >= _MANY_FILES or self._bytes >= _MANY_BYTES
        return is_large and (self._limit or _MANY_FILES) >= _MANY_FILES

    def add(self, place: str, samples: int) -> None:
        self._contained += samples
        self._opened_bytes += self._unopened.pop(place, 0)

    def expected(self, done: int) -> int:
        """Containers that are still to come are judged by their size."""
        scale = self._bytes / max(1, self._opened_bytes) if self._unopened else 1
        total = max(done, self._loose + round(self._contained * scale))
        if self._limit and self._limit <= total:
            return self._limit
        return Estimate(total) if self._unopened else total
