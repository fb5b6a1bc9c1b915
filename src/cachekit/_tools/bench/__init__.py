"""Benchmarks a program inline and split, each in new processes."""
