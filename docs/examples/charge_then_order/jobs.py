from taskq_sa import actor, current_job

from . import payments
from .db import engine, orders
from .reconciliation import reconcile


@actor
def checkout_failed(card: str, cents: int) -> None:
    current_job().client.enqueue(reconcile.job())


@actor(timeout=30, non_retryable=payments.CardDeclined, on_failure=checkout_failed)
def checkout(card: str, cents: int) -> int:
    job = current_job()
    key = job.idempotency_key
    charge_id = job.step("charge", payments.charge, card, cents, reference=str(job.id), idempotency_key=key)
    order = orders.insert().values(charge_id=charge_id, cents=cents, status="paid")
    with engine.connect() as conn:
        order_id = conn.execute(order.returning(orders.c.id)).scalar_one()
        job.complete(tx=conn, result=order_id)
        conn.commit()
    return order_id
