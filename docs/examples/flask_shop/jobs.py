from flask import current_app

from flask_shop.extensions import db
from flask_shop.models import Order
from taskq_sa import actor


@actor
def send_receipt(order_id: int) -> None:
    order = db.session.get_one(Order, order_id)
    order.receipt = f"Thanks from {current_app.name}"
    db.session.commit()
