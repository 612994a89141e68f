"""Helpers that several test packages, or the tests and the benchmarks, share."""
