import sys

from taskq_sa import Client

from .db import engine
from .jobs import start

with Client(engine) as client, engine.begin() as conn:
    print(start(client, conn, set(sys.argv[1:])))
