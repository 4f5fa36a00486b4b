import pytest

from jaxattn._backends.cuda.attention.sm90 import backward_scattered


@pytest.fixture(autouse=True)
def _both_backward_passes(monkeypatch):
    """Lets calls of any size choose the backward pass for scattered masks."""
    monkeypatch.setattr(backward_scattered, "LEAST_KEYS", 0)
    monkeypatch.setattr(backward_scattered, "LEAST_PAIRS", 0)
