"""A Selection as an output or a run records it, so that a rerun needs none of its options."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vqtok.errors import VqtokError, damaged, first_problem
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection


def record_of(scan: Scan, folder: Path) -> dict[str, Any]:
    """Tables go by their paths from `folder`, which need not name a home folder."""
    selection, start = scan.selection, os.path.realpath(folder)
    tables = selection.tables and tuple(os.path.relpath(t, start) for t in selection.tables)
    inferred = scan.layout.patterns if scan.is_inferred else ()
    options = asdict(replace(selection, tables=tables, inferred=inferred))
    return {k: list(v) if isinstance(v, tuple) else v for k, v in options.items() if v is not None}


def with_recorded(given: Selection, record: dict[str, Any], folder: Path) -> Selection:
    try:
        recorded = TypeAdapter(Selection).validate_python(record)
    except ValidationError as error:
        raise damaged(folder, first_problem(error)) from None
    if recorded.tables and given.tables is None:
        start = os.path.realpath(folder)
        tables = tuple(os.path.relpath(os.path.join(start, table)) for table in recorded.tables)
        if missing := [table for table in tables if not os.path.exists(table)]:
            raise VqtokError(
                f"{folder}: was made with the table {missing[0]}, which is no longer there. "
                "Name it with --table, or pass --table none."
            )
        recorded = replace(recorded, tables=tables)
    return given.over(recorded)
