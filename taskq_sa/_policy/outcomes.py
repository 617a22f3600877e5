"""How a run ended, and what that makes of its job."""

import random
from typing import Literal, NamedTuple

from taskq_sa._codec.failures import Failure
from taskq_sa.models import Backoff, Status

Kind = Literal[
    "succeeded",
    "errored",  # Worth another attempt.
    "failed",  # Not worth one.
    "snoozed",
    "released",  # Claimed, but handed back before it started.
    "crashed",  # Its lease ran out.
]


class Outcome(NamedTuple):
    job_id: str
    claim_no: int
    kind: Kind
    result: str | None = None
    failure: Failure | None = None
    backoff: Backoff | None = None
    delay: float = 0.0


class Tally(NamedTuple):
    """A job's counters. Only failures count against `max_attempts`."""

    attempt: int
    failures: int
    crashes: int
    deferrals: int


class Change(NamedTuple):
    status: Status
    tally: Tally
    delay: float = 0.0
    recorded_as: str | None = None  # The run's outcome in `job_attempts`, if it is kept there.


def decide(outcome: Outcome, tally: Tally, *, max_attempts: int, max_crashes: int) -> Change:
    match outcome.kind:
        case "succeeded":
            return Change("succeeded", tally, recorded_as="succeeded" if tally.attempt > 1 else None)
        case "errored" | "failed":
            tally = tally._replace(failures=tally.failures + 1)
            if outcome.kind == "failed" or tally.failures >= max_attempts:
                return Change("failed", tally, recorded_as="failed")
            return _again(tally, retry_delay(outcome.backoff or Backoff(), tally.failures), "failed")
        case "snoozed":
            return _again(tally._replace(attempt=tally.attempt - 1, deferrals=tally.deferrals + 1), outcome.delay)
        case "released":
            return _again(tally._replace(attempt=tally.attempt - 1), 0)
        case "crashed":
            tally = tally._replace(crashes=tally.crashes + 1)
            if tally.crashes >= max_crashes:
                return Change("crashed", tally, recorded_as="crashed")
            return _again(tally, 0, "crashed")


def _again(tally: Tally, delay: float, recorded_as: str | None = None) -> Change:
    return Change("scheduled" if delay > 0 else "pending", tally, delay, recorded_as)


def retry_delay(backoff: Backoff, failures: int) -> float:
    if backoff.kind == "fixed":
        return min(backoff.base, backoff.cap)
    if backoff.kind == "linear":
        return min(backoff.base * failures, backoff.cap)
    # Jitter goes upward, and downward at the cap, so that jobs that failed together never retry together.
    delay = min(backoff.base * 2.0 ** min(failures - 1, 64), backoff.cap)
    longest = min(delay * 1.25, backoff.cap)
    return random.uniform(max(longest / 1.25, min(backoff.base, longest)), longest)
