"""Benchmarks. `python -m benchmarks` writes their tables into the docs, and `python -m benchmarks.NAME` prints one."""
