"""Fixtures for the tests of CUDA's attention kernels."""

import jax
import pytest

from jaxattn._backends.cuda.runtime import handler


@pytest.fixture
def plans(monkeypatch):
    """The plans that the test has run so far."""
    found, run = [], handler.run
    monkeypatch.setattr(handler, "run", lambda plan, *rest: found.append(plan) or run(plan, *rest))
    jax.clear_caches()
    return found
