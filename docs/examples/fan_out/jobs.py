from pathlib import Path

import sqlalchemy as sa

from taskq_sa import Client, Schedule, actor, current_job

from .db import batches, engine, parts


def start(client: Client, conn: sa.Connection, paths: set[str]) -> int:
    batch_id: int = conn.execute(batches.insert().values(remaining=len(paths)).returning(batches.c.id)).scalar_one()
    if not paths:
        client.enqueue(report.job(batch_id), tx=conn)
        return batch_id
    handles = client.enqueue_many([count_words.job(batch_id, path) for path in paths], tx=conn)
    rows = [{"path": path, "job_id": handle.id} for path, handle in zip(paths, handles, strict=True)]
    conn.execute(parts.insert().values(batch_id=batch_id), rows)
    return batch_id


def settle(conn: sa.Connection, batch_id: int, path: str, words: int | None) -> None:
    part = parts.update().where(parts.c.batch_id == batch_id, parts.c.path == path, ~parts.c.settled)
    if not conn.execute(part.values(settled=True, words=words)).rowcount:
        return
    count_down = batches.update().where(batches.c.id == batch_id).values(remaining=batches.c.remaining - 1)
    if conn.scalar(count_down.returning(batches.c.remaining)) == 0:
        current_job().client.enqueue(report.job(batch_id), tx=conn)


@actor
def give_up(batch_id: int, path: str) -> None:
    with engine.begin() as conn:
        settle(conn, batch_id, path, None)


@actor(non_retryable=FileNotFoundError, on_failure=give_up)
def count_words(batch_id: int, path: str) -> None:
    words = len(Path(path).read_bytes().split())
    with engine.begin() as conn:
        settle(conn, batch_id, path, words)
        current_job().complete(tx=conn)


@actor
def report(batch_id: int) -> None:
    with engine.begin() as conn:
        totals = sa.select(sa.func.sum(parts.c.words), sa.func.count(parts.c.words), sa.func.count())
        words, counted, files = conn.execute(totals.where(parts.c.batch_id == batch_id)).one()
        text = f"{words or 0} words in {counted} of {files} files"
        conn.execute(batches.update().where(batches.c.id == batch_id).values(report=text))
        current_job().complete(tx=conn)


@actor
def settle_leftovers() -> None:
    job = current_job()
    with engine.connect() as conn:
        unsettled = conn.execute(parts.select().where(~parts.c.settled)).all()
    for part in unsettled:
        job.checkpoint()
        if job.client.get(part.job_id).status in ("cancelled", "failed", "crashed", "abandoned"):
            give_up(part.batch_id, part.path)


leftovers = Schedule("settle-leftovers", "5m", settle_leftovers.job(), skip_if_unfinished=True)
