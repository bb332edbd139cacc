"""Benchmarks of the episodic memories."""
