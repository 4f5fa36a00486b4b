"""The gradient of attention sinks, which needs no kernel."""

import jax
import jax.numpy as jnp

from jaxattn._problems import Arrays


def sink_gradient(saved: Arrays, delta: jax.Array) -> jax.Array:
    """dSinks `[..., H]`, given `sinks`, `lse` and any `lse_lo`, and each row's `delta [..., H, T]`.

    A sink is a key with no value, so its score's gradient is its probability times minus delta.
    """
    sinks, lse = saved["sinks"][..., None], saved["lse"]
    is_infinite = jnp.isinf(sinks) & (sinks == lse)
    exponents = jnp.where(is_infinite, 0, sinks - lse) - saved.get("lse_lo", 0)
    return -(jnp.exp(exponents) * delta).sum(-1)
