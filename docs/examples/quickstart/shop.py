import os
from decimal import Decimal

import sqlalchemy as sa
from jobs import send_receipt
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from taskq_sa import Client


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"

    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[Decimal]


engine = sa.create_engine(sa.make_url(os.environ["TASKQ_DATABASE_URL"]).set(drivername="postgresql+psycopg"))
Base.metadata.create_all(engine)

with Client(engine) as client:
    with Session(engine) as session, session.begin():
        order = Order(total=Decimal("9.90"))
        session.add(order)
        session.flush()
        handle = client.enqueue(send_receipt.job(order.id, order.total), tx=session)

    print(handle.result(timeout=30))
