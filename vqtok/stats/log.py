"""A run's metrics log: one JSON object of numbers a line."""

import json
import math
from pathlib import Path

from vqtok.errors import damaged, reading

LOG_FILE = "metrics.jsonl"


def read_log(path: Path) -> list[dict[str, float]]:
    with reading(path):
        # A killed run may leave an unfinished last line.
        *lines, _ = path.read_bytes().split(b"\n")
    try:
        entries = [json.loads(line) for line in lines if line.strip()]
        if all("step" in e and all(map(math.isfinite, e.values())) for e in entries):
            return entries
    except (ValueError, TypeError, AttributeError):
        pass
    raise damaged(path, "a line is not a JSON object of numbers with a step")
