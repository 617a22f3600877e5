"""Connections: how they are made, kept, timed and retried.

Code here is written as blocking code against SQLAlchemy's sync API. With an async driver it runs in SQLAlchemy's
greenlet bridge, where each wait yields to the event loop.
"""
