"""Tests of the benchmarks, at tiny sizes."""
