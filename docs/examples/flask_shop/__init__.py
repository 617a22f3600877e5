import os

from flask import Flask, abort, request

from flask_shop.extensions import db, taskq
from flask_shop.jobs import send_receipt
from flask_shop.models import Base, Order
from taskq_sa.web import AdminUI


def create_app() -> Flask:
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
    db.init_app(app)
    taskq.init_app(app)
    if password := os.environ.get("ADMIN_PASSWORD"):
        with app.app_context():
            AdminUI(db.engine, password=password).mount(app, "/admin/jobs")

    @app.post("/orders")
    def place_order() -> dict[str, object]:
        order = Order(email=request.form["email"])
        db.session.add(order)
        db.session.flush()
        handle = taskq.enqueue(send_receipt.job(order.id))
        if "@" not in order.email:
            abort(400)  # Rolls back the order and its job.
        db.session.commit()
        return {"order": order.id, "job": handle.id}

    @app.get("/jobs/<uuid:job_id>")
    def job_status(job_id: str) -> dict[str, str]:
        return {"status": taskq.client.get(job_id).status}

    @app.cli.command()
    def create_tables() -> None:
        Base.metadata.create_all(db.engine)

    return app
