"""A Selection as an output or a run records it, so that a rerun needs none of its options."""

import os
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vqtok.errors import VqtokError, damaged, first_problem
from vqtok.sources.scan import Scan
from vqtok.sources.selection import Selection
from vqtok.storage.locations import Location, at, is_url


def record_of(scan: Scan, folder: Location) -> dict[str, Any]:
    """Tables go by their paths from `folder`, which need not name a home folder."""
    selection = scan.selection
    tables = selection.tables and tuple(_moved(table, ".", folder) for table in selection.tables)
    inferred = scan.layout.patterns if scan.is_inferred else ()
    options = asdict(replace(selection, tables=tables, inferred=inferred))
    del options["infers_classes"]
    return {k: list(v) if isinstance(v, tuple) else v for k, v in options.items() if v is not None}


def with_recorded(given: Selection, record: dict[str, Any], folder: Location) -> Selection:
    try:
        recorded = TypeAdapter(Selection).validate_python(record)
    except ValidationError as error:
        raise damaged(folder, first_problem(error)) from None
    if recorded.tables and given.tables is None:
        tables = tuple(_moved(table, folder, ".") for table in recorded.tables)
        if missing := [table for table in tables if not at(table).exists()]:
            raise VqtokError(
                f"{folder}: was made with the table {missing[0]}, which is no longer there. "
                "Name it with `tables`, or pass `tables='none'`."
            )
        recorded = replace(recorded, tables=tables)
    return given.over(recorded)


def _moved(table: str, old: Location | str, new: Location | str) -> str:
    """A path from the folder `old` as one from `new`. With a URL for either, it stays as it is."""
    if any(is_url(str(place)) for place in (table, old, new)):
        return table
    return os.path.relpath(
        os.path.join(os.path.realpath(str(old)), table), os.path.realpath(str(new))
    )
