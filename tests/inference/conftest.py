import jax
import pytest

from jaxsr.inference import predictor, program
from jaxsr.inference.predictor import TilePredictor


@pytest.fixture
def compilations():
    """The XLA compilations during the test, which starts with an empty program cache."""
    events = []

    def record_event(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    program.compile_program.cache_clear()
    predictor._get_unpadded_tile_types.cache_clear()
    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)


@pytest.fixture
def batches(monkeypatch):
    """The device output of each batch that is dispatched during the test."""
    outputs = []
    dispatch_batch = TilePredictor.dispatch_batch

    def record_batch(self, *arguments):
        results = dispatch_batch(self, *arguments)
        outputs.append(results[0])
        return results

    monkeypatch.setattr(TilePredictor, "dispatch_batch", record_batch)
    return outputs
