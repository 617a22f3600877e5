import os

import sqlalchemy as sa

engine = sa.create_engine(sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))

orders = sa.Table(
    "orders",
    sa.MetaData(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("charge_id", sa.Text, nullable=False, unique=True),
    sa.Column("cents", sa.Integer, nullable=False),
    sa.Column("status", sa.Text, nullable=False),  # "paid" or "void"
)

if __name__ == "__main__":
    orders.create(engine, checkfirst=True)
