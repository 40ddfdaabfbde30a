"""Benchmarks: `make bench` and `make bench-features`. They need Linux."""
