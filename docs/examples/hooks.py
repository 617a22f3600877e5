import os
from collections.abc import Iterator

import sentry_sdk
import sqlalchemy as sa
from sqlalchemy.orm import scoped_session, sessionmaker

from taskq_sa import JobContext, current_job, job_middleware, worker_lifespan

session = scoped_session(sessionmaker(), scopefunc=current_job)


@worker_lifespan
def database() -> Iterator[None]:
    engine = sa.create_engine(os.environ["DATABASE_URL"])
    session.session_factory.configure(bind=engine)
    yield
    engine.dispose()


@job_middleware
def sentry(job: JobContext) -> Iterator[None]:
    with sentry_sdk.isolation_scope() as scope:
        scope.set_tags({"actor": job.actor, "job_id": str(job.id), "attempt": job.attempt})
        try:
            yield
        except Exception:
            sentry_sdk.capture_exception()
            raise


@job_middleware
def unit_of_work(job: JobContext) -> Iterator[None]:
    try:
        yield
        session.commit()
    finally:
        session.remove()
