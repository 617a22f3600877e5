"""The three numbers of a stop, in order: a job's timeout < the worker's stop deadline < the supervisor's grace."""

import math
from typing import NamedTuple

KUBERNETES_GRACE = 30.0


class StopTimes(NamedTuple):
    """Seconds after the signal."""

    deadline: float  # Jobs that still run are interrupted.
    give_up: float  # Those that have not stopped are left to their leases.
    gone: float  # The process has exited, whatever the database does.


def stop_times(grace: float, cleanup_grace: float) -> StopTimes:
    reserve = min(grace / 5, 3.0)
    give_up = grace - reserve
    return StopTimes(give_up - min(cleanup_grace, grace / 5), give_up, grace - reserve / 2)


def at_once(cleanup_grace: float) -> StopTimes:
    """For a second signal: interrupt now, and leave a moment to tidy up."""
    give_up = min(max(cleanup_grace, 0.25), 1.0)
    return StopTimes(0.0, give_up, give_up + 1.5)


def grace_for(timeout: float, cleanup_grace: float) -> int:
    """The shortest grace, in whole seconds, whose stop deadline is a second past the timeout."""
    grace = math.ceil(timeout)
    while (short := timeout + 1 - stop_times(grace, cleanup_grace).deadline) > 0:
        grace += math.ceil(short)
    return grace
