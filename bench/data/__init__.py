"""The recordings and keys that the benchmarks run on."""
