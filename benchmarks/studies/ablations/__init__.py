"""Ablations of network components: `python -m benchmarks.studies.ablations`."""
