import click


@click.command()
def demo() -> None:
    """Show the queue at work, on a temporary PostgreSQL."""
    from taskq_sa._embedded import EmbeddedPostgres
    from taskq_sa.cli import tour

    click.echo("Starting a temporary PostgreSQL...")
    with EmbeddedPostgres() as server:
        tour.run(server.url)
    click.echo("\nThe database is stopped and removed. Next, try `taskq dev myapp.jobs` with actors of your own.")
