"""All SQL, one module a topic.

Each operation is a plain function of a sync `Connection` that never commits, sleeps or calls user code. One that
needs several statements to be atomic says so. Statements are built once for each schema.
"""
