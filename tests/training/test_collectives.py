"""Counts a step's all-reduces in XLA's text, independently of `jaxsr.compilation`."""

import re

import jax
import numpy as np
import optax

from jaxsr.training import TrainStep
from tests.support.helpers import build_random_model


def test_a_scanned_network_has_one_all_reduce_outside_all_loops():
    model = build_random_model("EDSR", scale=2, channels=4, blocks=3)
    step = TrainStep(model, optax.sgd(0.1), devices=jax.devices("cpu"))
    pair = (np.zeros((8, 4, 4, 3), np.uint8), np.zeros((8, 8, 8, 3), np.uint8))
    batch = jax.device_put(pair, step.batch_sharding)
    program_text = jax.jit(step).lower(step.init(), batch).compile().as_text()
    subcomputations, entry_computation = program_text.split("\nENTRY ")
    all_reduce = re.compile(r" all-reduce(?:-start)?\(")
    assert " while(" in program_text
    assert len(all_reduce.findall(subcomputations)) == 0
    assert len(all_reduce.findall(entry_computation)) == 1
