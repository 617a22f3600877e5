"""Benchmarks of taskq_sa, alone and beside other queues. See `python -m benchmarks --help`."""
