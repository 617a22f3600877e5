import click

from taskq_sa.cli import options


@click.command()
@options.database
def migrate(url: str | None, schema: str | None) -> None:
    """Create or upgrade the queue's tables."""
    from taskq_sa.client import Client

    with Client(url, schema=schema) as client:
        applied = client.migrate()
    click.echo(f"Applied revision {', '.join(applied)}." if applied else "The schema is up to date.")
