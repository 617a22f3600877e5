"""The command line: parse, call, save."""

from pathlib import Path

import click

from benchmarks import buffers, drain, horizon, report
from benchmarks.contenders import CONTENDERS, TASKQ
from benchmarks.server import open_server

COUNT = click.IntRange(min=1)

url_option = click.option(
    "--url", help="A server, not a pooler, on which to create and drop databases.  [default: an embedded one]"
)
out_option = click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path(__file__).with_name("results"),
    help="The folder for the results.  [default: benchmarks/results]",
)
concurrency_option = click.option("--concurrency", type=click.IntRange(min=2), default=100)


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Measure taskq_sa. Leave the machine otherwise idle."""


@main.command("drain")
@click.option("--jobs", type=COUNT, default=20_000)
@click.option("--runs", type=COUNT, default=5, help="For each queue.")
@concurrency_option
@url_option
@out_option
def drain_command(jobs: int, runs: int, concurrency: int, url: str | None, out: Path) -> None:
    """One worker drains no-op jobs, beside other queues."""
    out.mkdir(parents=True, exist_ok=True)
    with open_server(url) as server:
        results = drain.measure(server, CONTENDERS, jobs, concurrency, runs)
        report.save(out / "drain.json", server, CONTENDERS, results)


@main.command("horizon")
@click.option("--jobs", type=COUNT, default=200_000)
@click.option("--rounds", type=COUNT, default=10, help="Each enqueues its share of the jobs and gives one point.")
@concurrency_option
@url_option
@out_option
def horizon_command(jobs: int, rounds: int, concurrency: int, url: str | None, out: Path) -> None:
    """Claims under a pinned MVCC horizon, cursor on and off."""
    if jobs % rounds or jobs // rounds < 2 * concurrency:
        raise click.UsageError("--jobs must divide evenly into --rounds, each at least twice --concurrency")
    out.mkdir(parents=True, exist_ok=True)
    with open_server(url) as server:
        results = horizon.measure(server, jobs, rounds, concurrency)
        report.save(out / "horizon.json", server, horizon.VARIANTS, results)
    horizon.draw(out / "horizon.json", out / "horizon.png")


@main.command("buffers")
@click.option("--jobs", type=COUNT, default=200_000)
@url_option
@out_option
def buffers_command(jobs: int, url: str | None, out: Path) -> None:
    """Buffers of each operation, fresh and under a pin."""
    out.mkdir(parents=True, exist_ok=True)
    results = {}
    with open_server(url) as server:
        for analyzed in buffers.STATISTICS:
            with server.fresh_database() as database:
                result = results[analyzed] = buffers.measure(database, "taskq", jobs, 20_000, analyzed)
            pairs = (f"{name} {fresh:,.0f} -> {result['pinned'][name]:,.0f}" for name, fresh in result["fresh"].items())
            slices = result["catch_up"]
            click.echo(
                f"analyzed {analyzed}: {', '.join(pairs)}; {len(slices)} calls to catch up, at most {max(slices):,}"
            )
        report.save(out / "buffers.json", server, [TASKQ], results)


if __name__ == "__main__":
    main()
