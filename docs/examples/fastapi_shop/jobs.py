import asyncio

from fastapi_shop.db import sessions
from fastapi_shop.models import Order
from taskq_sa import actor


@actor
async def send_receipt(order_id: int) -> None:
    await asyncio.sleep(0.5)  # Stands for the mail service.
    async with sessions.begin() as session:
        order = await session.get_one(Order, order_id)
        order.receipt = "Thanks"
