import os

import sqlalchemy as sa

engine = sa.create_engine(sa.make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg"))
metadata = sa.MetaData()

batches = sa.Table(
    "batches",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("remaining", sa.Integer, nullable=False),
    sa.Column("report", sa.Text),
)
parts = sa.Table(
    "parts",
    metadata,
    sa.Column("batch_id", sa.ForeignKey(batches.c.id), primary_key=True),
    sa.Column("path", sa.Text, primary_key=True),
    sa.Column("job_id", sa.Uuid, nullable=False),
    sa.Column("settled", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("words", sa.Integer),  # Stays NULL if the part did not succeed.
)

if __name__ == "__main__":
    metadata.create_all(engine)
