"""Reads, writes and converts PyTorch state dicts without PyTorch."""
