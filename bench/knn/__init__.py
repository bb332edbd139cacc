"""Benchmarks of nearest-neighbour search."""
