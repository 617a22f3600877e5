"""Takes and sends the old form."""

from taskq_sa import Call, actor


@actor
def send_receipt(order_id: int, email: str) -> str:
    return f"order {order_id} to {email}"


def receipt(order_id: int, email: str) -> Call[str]:
    return send_receipt.job(order_id, email=email)
