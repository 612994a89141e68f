"""The harness of `python -m benchmarks` and `python -m benchmarks.gpu`.

A case (`cases`) runs under several settings (`settings`), each in its own worker process. The
driver controls the processes through `workers`. Inside a process, `worker_main` times the `Job`
that `jax_job`, `torch_job` or `runtime_job` builds.
"""
