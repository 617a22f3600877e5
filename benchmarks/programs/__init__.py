"""What the benchmarks run in other processes, some of them in environments that lack taskq_sa."""
