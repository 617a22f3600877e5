"""Takes and sends the new form."""

from taskq_sa import Call, actor


@actor
def send_receipt(order_id: int, recipients: list[str]) -> str:
    return f"order {order_id} to {', '.join(recipients)}"


def receipt(order_id: int, email: str) -> Call[str]:
    return send_receipt.job(order_id, recipients=[email])
