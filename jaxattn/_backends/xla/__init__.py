"""The `jax.numpy` implementation of every op."""

from jaxattn._problems import Arrays, Call


def run(call: Call, arrays: Arrays) -> Arrays:
    raise NotImplementedError
