import click


@click.command()
def deploy() -> None:
    """Print a systemd unit, a Compose file or a Kubernetes Deployment for a worker."""
    raise click.ClickException("not available yet")
