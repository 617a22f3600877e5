"""How fast one producer enqueues, with each call its own commit and no worker running.

A call includes building its jobs. The first tenth of the calls, which connect and prepare, are off the clock.
"""

import math
from collections.abc import Sequence

from benchmarks.contenders import Contender
from benchmarks.rounds import Results, compare
from benchmarks.server import Server, connect, scalar

WAYS = ("bulk", "sync", "async")


def measure(
    server: Server, contenders: Sequence[Contender], way: str, seconds: float, runs: int, batch: int
) -> Results:
    command, arguments = ("enqueue", {"jobs": batch}) if way == "bulk" else (f"enqueue_{way}", {})
    size = arguments.get("jobs", 1)

    def rate(contender: Contender, url: str) -> float:
        calls = contender.call(command, url, calls={"seconds": seconds}, **arguments)
        with connect(url) as conn:
            contender.verify_stored(scalar(conn, contender.waiting), size * len(calls["times"]))
        timed = calls["times"][math.ceil(len(calls["times"]) / 10) :]
        return size * len(timed) / (calls["ended"] - timed[0])

    title = f"Bulk enqueue, {batch:,} a call" if way == "bulk" else f"Single enqueue, {way}"
    able = [each for each in contenders if each.sync_enqueue or way != "sync"]
    return compare(server, able, runs, title, "jobs/s", rate) | {"seconds": seconds, "jobs_a_call": size}
