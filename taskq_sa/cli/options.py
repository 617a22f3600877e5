"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


schema = click.option("--schema", metavar="NAME", help="The queue's schema [env TASKQ_SCHEMA_NAME, else taskq].")
database = together(
    click.option("--database-url", "--url", "url", metavar="URL", help="The database [env TASKQ_DATABASE_URL]."), schema
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
