"""Benchmarks beside the peers. Run them with ``make bench``."""
