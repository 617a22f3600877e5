"""One run of a job: from its stored payload to an outcome. Nothing here raises on a job's account."""

import inspect
import logging
from typing import Any

from taskq_sa._codec import failures
from taskq_sa._codec.failures import Failure
from taskq_sa._codec.storable import Unstorable, refuse_oversize
from taskq_sa._codec.typed import Misfit
from taskq_sa._core.claim import Claimed
from taskq_sa._log import log
from taskq_sa._policy.options import Options, overrides_from_json
from taskq_sa._policy.outcomes import Kind, Outcome
from taskq_sa.actors import AnyActor
from taskq_sa.context import Host, JobContext, Snooze, running


class Run(JobContext):
    __slots__ = ("declared", "is_over", "max_result_size")

    def __init__(self, claimed: Claimed, host: Host, declared: AnyActor, max_result_size: int) -> None:
        self._claimed, self._host, self._metadata = claimed, host, None
        self.declared, self.max_result_size = declared, max_result_size
        self.is_over = False

    @property
    def claimed(self) -> Claimed:
        return self._claimed

    def call(self) -> Outcome:
        running.set(self)
        try:
            return self._returned(self.declared._invoke(self._arguments()))
        except BaseException as error:
            return self._raised(error)

    async def acall(self) -> Outcome:
        running.set(self)
        try:
            return self._returned(await self.declared._invoke(self._arguments()))
        except BaseException as error:
            return self._raised(error)

    def outcome(self, kind: Kind, failure: Failure | None = None, delay: float = 0.0) -> Outcome:
        claimed = self._claimed
        return Outcome(claimed.id, claimed.claim_no, kind, None, failure, self.options()["backoff"], delay)

    def options(self) -> Options:
        """The actor's options as this worker has them, under the job's own."""
        if self._claimed.options is not None:
            try:
                return self.declared._options | overrides_from_json(self._claimed.options)
            except Exception as error:
                log(logging.WARNING, "job.options_ignored", str(error), job_id=self._claimed.id, actor=self.actor)
        return self.declared._options

    def _arguments(self) -> dict[str, Any]:
        try:
            return self.declared._codecs[0].decode(self._claimed.payload)  # type: ignore[no-any-return]
        except Misfit as misfit:
            raise _BadPayload(misfit) from None

    def _returned(self, value: object) -> Outcome:
        claimed = self._claimed
        if value is None and self.declared._codecs[1].takes_none:
            return Outcome(claimed.id, claimed.claim_no, "succeeded")
        try:
            if inspect.iscoroutine(value):
                value.close()
                raise Unstorable("result is a coroutine that was never awaited; is a sync decorator hiding it?")
            result = self.declared._codecs[1].encode(value)
            refuse_oversize("result", result, self.max_result_size)
        except BaseException as error:
            # The work is done, so running it again would be wrong.
            return self.outcome("failed", Failure("ResultValidationError", failures.describe(error).message))
        return Outcome(claimed.id, claimed.claim_no, "succeeded", result)

    def _raised(self, error: BaseException) -> Outcome:
        if isinstance(error, _BadPayload):
            # During a rolling deploy, the next worker to try may have the code that these names fit.
            kind: Kind = "errored" if error.misfit.names_only else "failed"
            return self.outcome(kind, Failure("PayloadValidationError", failures.describe(error.misfit).message))
        if snooze := _snooze_in(error):
            return self.outcome("snoozed", delay=snooze.delay)
        return self.outcome("errored" if self._is_retryable(error) else "failed", failures.describe(error))

    def _is_retryable(self, error: BaseException) -> bool:
        options = self.declared._options
        if isinstance(error, options["non_retryable"]):
            return False
        try:
            verdict = options["retry_classifier"](error) if "retry_classifier" in options else None
            return verdict is None or bool(verdict)
        except BaseException as fault:
            trace = failures.describe(fault).traceback
            log(logging.ERROR, "job.classifier_failed", traceback=trace, job_id=self._claimed.id, actor=self.actor)
            return True


class _BadPayload(Exception):
    def __init__(self, misfit: Misfit) -> None:
        self.misfit = misfit


def _snooze_in(error: BaseException) -> Snooze | None:
    """Also one that a task group has wrapped, if it wraps nothing else."""
    if isinstance(error, BaseExceptionGroup):
        inner = [_snooze_in(member) for member in error.exceptions]
        return inner[0] if all(inner) else None
    return error if isinstance(error, Snooze) else None
