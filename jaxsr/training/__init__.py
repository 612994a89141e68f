"""The training loop and the train step.

It re-exports `Config`, `load_config` and `join_hosts` for training scripts.
"""

from jaxsr.config.loading import load_config
from jaxsr.config.schema import Config
from jaxsr.distributed.runtime import join_hosts
from jaxsr.training.loop import train
from jaxsr.training.step import TrainState, TrainStep

__all__ = ["Config", "TrainState", "TrainStep", "join_hosts", "load_config", "train"]
