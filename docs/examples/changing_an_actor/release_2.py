"""Takes both forms, and sends the old one."""

from taskq_sa import Call, actor


@actor
def send_receipt(order_id: int, email: str | None = None, recipients: list[str] | None = None) -> str:
    if recipients is None:
        recipients = [email] if email else []
    return f"order {order_id} to {', '.join(recipients)}"


def receipt(order_id: int, email: str) -> Call[str]:
    return send_receipt.job(order_id, email=email)
