"""Takes both forms, and sends the new one."""

from taskq_sa import Call

from .release_2 import send_receipt


def receipt(order_id: int, email: str) -> Call[str]:
    return send_receipt.job(order_id, recipients=[email])
