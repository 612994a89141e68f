"""Measurements of time, memory and compilation. Each module is a command."""
