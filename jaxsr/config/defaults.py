"""The defaults that `jaxsr train` and `jaxsr.train` share, other than those of config fields."""

DEFAULT_CONFIG = "default"
"""The built-in config that is trained when none is specified."""

DEFAULT_RUNS_DIRECTORY = "runs"
"""The parent of the run directory, if the config has no `workdir`."""

DEFAULT_HOST_TIMEOUT_SECONDS = 60
"""The time without a heartbeat after which a host is considered dead."""
