"""Run directories: checkpoints, metrics, remote storage and migrations. All of it is internal."""

__all__: list[str] = []
