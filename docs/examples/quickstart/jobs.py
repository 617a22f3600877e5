from decimal import Decimal

from taskq_sa import actor


@actor(max_attempts=5)
def send_receipt(order_id: int, total: Decimal) -> str:
    return f"sent a receipt of {total} for order {order_id}"
