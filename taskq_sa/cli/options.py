"""Options that several commands share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def names(texts: Iterable[str]) -> list[str]:
    """From a flag that may be repeated, and may hold several names with commas between them."""
    from taskq_sa.settings import split_names

    return [name for text in texts for name in split_names(text)]


schema = click.option("--schema", metavar="NAME", help="The queue's schema [env TASKQ_SCHEMA_NAME, else taskq].")
database = together(
    click.option("--database-url", "--url", "url", metavar="URL", help="The database [env TASKQ_DATABASE_URL]."), schema
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
