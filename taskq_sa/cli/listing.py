"""Printing records as a table or as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import click

from taskq_sa._log import printable


def show(records: Sequence[Any], columns: Sequence[str], *, as_json: bool, if_empty: str) -> None:
    """JSON has all fields of each dataclass, and the table only `columns`."""
    if as_json:
        return click.echo(json.dumps([dataclasses.asdict(record) for record in records], default=str, indent=2))
    if not records:
        return click.echo(if_empty)
    rows = [[name.upper() for name in columns], *([_cell(getattr(each, name)) for name in columns] for each in records)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = ",".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
    return printable(text) or "-"
