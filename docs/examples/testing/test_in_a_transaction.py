import pytest
import sqlalchemy as sa
from signup import sign_up
from sqlalchemy.orm import Session


@pytest.fixture
def taskq_connection(taskq_database_url):
    engine = sa.create_engine(sa.make_url(taskq_database_url).set(drivername="postgresql+psycopg"))
    with engine.connect() as connection, connection.begin() as transaction:
        yield connection
        transaction.rollback()
    engine.dispose()


def test_inside_the_transaction(taskq, taskq_connection):
    with Session(taskq_connection, join_transaction_mode="create_savepoint") as session:
        sign_up(taskq.client, "a@example.com", session)
        session.commit()
    assert len(taskq.drain()) == 2
