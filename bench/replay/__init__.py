"""Benchmarks of the replay buffer."""
