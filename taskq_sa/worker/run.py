"""One run of a job: from its stored payload to an outcome. Nothing here raises on a job's account."""

import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from taskq_sa import _checks
from taskq_sa._codec import failures
from taskq_sa._codec.failures import Failure
from taskq_sa._codec.typed import Misfit
from taskq_sa._core.claim import Claimed
from taskq_sa._log import log
from taskq_sa._policy.options import Options, overrides_from_json
from taskq_sa._policy.outcomes import PAST_DEADLINE, Kind, Outcome
from taskq_sa.context import JobContext, Snooze, running
from taskq_sa.errors import JobTimeout
from taskq_sa.hooks import Hook, await_within, call_within

Reason = Literal["hand-back", "isolation", "heartbeat_timeout", "timeout", "schedule_to_close", "cancel", "lost lease"]
# When there are several, the later one here decides the outcome.
_REASONS: tuple[Reason, ...] = Reason.__args__  # type: ignore[attr-defined]
OUT_OF_TIME = ("heartbeat_timeout", "timeout", "schedule_to_close")
_BRIEF = 0.01  # A run this short is spared the look at its limits.
UNCOMMITTED = Failure("CompletionNotCommitted", "the actor returned without committing the transaction of complete()")


class Run(JobContext):
    """The worker's side of a job's context."""

    middleware: tuple[Hook, ...] = ()
    claimed_at = 0.0
    start_at = 0.0  # When its rate limit's token is there.
    began_at = math.inf
    seconds = -1.0  # How long its code ran.
    stored_progress: object = None
    ended: Outcome | None = None
    parting: Outcome | None = None  # What the job is to become if this worker dies, in place of a crash.
    reasons: tuple[Reason, ...] = ()
    force_at = stuck_at = math.inf
    is_forced = is_stuck = False
    thread_id: int | None = None
    _options: Options | None = None

    @property
    def claimed(self) -> Claimed:
        return self._claimed

    def call(self) -> Outcome:
        running.set(self)
        try:
            if self.middleware:
                return self.end(self._returned(call_within(self.middleware, self, self._invocation())))
            return self.end(self._returned(self._declared._invoke(self._arguments())))
        except BaseException as error:
            return self.end(self._raised(error))

    async def acall(self) -> Outcome:
        running.set(self)
        try:
            if self.middleware:
                return self.end(self._returned(await await_within(self.middleware, self, self._invocation())))
            return self.end(self._returned(await self._declared._invoke(self._arguments())))
        except BaseException as error:
            return self.end(self._raised(error))

    def end(self, outcome: Outcome) -> Outcome:
        """Work that finished before its code heard of a cancel or a hand-back stands. Work past its time does not."""
        if os.getpid() != self._host.pid:  # The job forked, and this is the copy. It must not act as a worker.
            os._exit(int(outcome.kind != "succeeded"))
        self.seconds = time.monotonic() - self.began_at
        if self.seconds > _BRIEF:
            self._look_at_clock()
        if self._stop and (self._was_told or self._stop in OUT_OF_TIME) and not self._fatal:
            outcome = self.stopped(outcome.failure and outcome.failure.traceback)
        self.ended = outcome
        return outcome

    def checkpoint(self) -> None:
        self._beat_at = time.monotonic()
        self._look_at_clock()
        super().checkpoint()

    def _look_at_clock(self) -> None:
        """The worker does so too, but not while a job blocks its loop."""
        if not self._stop and (reason := self.overdue(time.monotonic())):
            self._stop = reason

    def ask_to_stop(self, reason: Reason) -> None:
        self.reasons += (reason,)
        self._ask_to_stop(max(self.reasons, key=_REASONS.index))

    def overdue(self, now: float) -> Reason | None:
        """A limit that the run has passed, and was not yet stopped for."""
        options, left = self.options(), self._claimed.seconds_left
        limits: tuple[tuple[Reason, float, float | None], ...] = (
            ("schedule_to_close", self.claimed_at, left),
            ("timeout", self.began_at, options["timeout"]),
            ("heartbeat_timeout", max(self.began_at, self._beat_at), options.get("heartbeat_timeout")),
        )
        for reason, since, limit in limits:
            if limit is not None and now >= since + limit and reason not in self.reasons:
                return reason
        return None

    def stopped(self, traceback: str | None = None) -> Outcome:
        """The outcome of a run that was stopped. If it was cancelled, its row says so."""
        if self._stop == "schedule_to_close":
            return self.outcome("failed", PAST_DEADLINE._replace(traceback=traceback))
        # A job that was cut off may well hang on a dead connection, which is not its fault.
        if self._stop not in OUT_OF_TIME or self.reasons[:1] == ("isolation",):
            return self.outcome("interrupted")
        what = "ran" if self._stop == "timeout" else "reached no checkpoint"
        error = JobTimeout(f"the attempt {what} for over {self.options()[self._stop]:g} s, its {self._stop}")
        return self.failure(error, Failure("JobTimeout", str(error), traceback))

    def failure(self, error: BaseException, failure: Failure) -> Outcome:
        return self.outcome("errored" if self._is_retryable(error) else "failed", failure)

    def outcome(self, kind: Kind, failure: Failure | None = None, delay: float = 0.0) -> Outcome:
        claimed = self._claimed
        return Outcome(claimed.id, claimed.claim_no, kind, None, failure, self.options()["backoff"], delay)

    def options(self) -> Options:
        """The actor's options as this worker has them, under the job's own."""
        if self._options is None:
            self._options = self._declared._options
            try:
                if self._claimed.options is not None:
                    self._options = self._options | overrides_from_json(self._claimed.options)
            except Exception as error:
                log(logging.WARNING, "job.options_ignored", str(error), job_id=self._claimed.id, actor=self.actor)
        return self._options

    def _invocation(self) -> Callable[[], Any]:
        return partial(self._declared._invoke, self._arguments())

    def _arguments(self) -> dict[str, Any]:
        try:
            return self._declared._codecs[0].decode(self._claimed.payload)  # type: ignore[no-any-return]
        except Misfit as misfit:
            raise BadPayload(misfit) from None

    def _returned(self, value: object) -> Outcome:
        if self._fatal:
            raise self._fatal
        if self._has_completed:
            # If it was committed, the job is no longer running and this changes nothing.
            return self.outcome("errored", UNCOMMITTED)
        codec = self._declared._codecs[1]
        if (value is None and codec.takes_none) or self._was_told:
            return Outcome(self._claimed.id, self._claimed.claim_no, "succeeded")
        return Outcome(self._claimed.id, self._claimed.claim_no, "succeeded", self._encoded(codec, value))

    def _raised(self, error: BaseException) -> Outcome:
        if isinstance(error, SystemExit) and os.getpid() != self._host.pid:
            os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
        if self._fatal:
            return self.outcome("failed", failures.describe(self._fatal))
        if isinstance(error, BadPayload):
            # During a rolling deploy, the next worker to try may have the code that these names fit.
            kind: Kind = "errored" if error.misfit.names_only else "failed"
            return self.outcome(kind, Failure("PayloadValidationError", failures.describe(error.misfit).message))
        if snooze := _snooze_in(error):
            try:  # A subclass may have set it to anything.
                return self.outcome(
                    "throttled" if snooze.throttle else "snoozed", delay=_checks.seconds("Snooze delay", snooze.delay)
                )
            except Exception as fault:
                error = fault
        if self._was_told:  # `end` replaces this, and the classifier need not hear of it.
            return self.outcome("errored", failures.describe(error))
        return self.failure(error, failures.describe(error))

    def _is_retryable(self, error: BaseException) -> bool:
        options = self._declared._options
        if isinstance(error, options["non_retryable"]):
            return False
        try:
            verdict = options["retry_classifier"](error) if "retry_classifier" in options else None
            return verdict is None or bool(verdict)
        except BaseException as fault:
            trace = failures.describe(fault).traceback
            log(logging.ERROR, "job.classifier_failed", traceback=trace, job_id=self._claimed.id, actor=self.actor)
            return True


class BadPayload(Exception):
    def __init__(self, misfit: Misfit) -> None:
        self.misfit = misfit


def _snooze_in(error: BaseException) -> Snooze | None:
    """Also one that a task group has wrapped, if it wraps nothing else."""
    if isinstance(error, BaseExceptionGroup):
        inner = [_snooze_in(member) for member in error.exceptions]
        return inner[0] if all(inner) else None
    return error if isinstance(error, Snooze) else None
