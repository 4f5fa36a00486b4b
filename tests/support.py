"""What the kernels do not take yet. This table is the only reason for which the suite may skip an implementation."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxattn


def _given(name):
    return lambda call: call.get(name) is not None


NOT_YET_IN_KERNELS = {
    "float64": lambda call: jnp.result_type(call["query"]) == "float64",
    "widths above 256": lambda call: max(call["query"].shape[-1], call["value"].shape[-1]) > 256,
    "bias": _given("bias"),
    "mask": _given("mask"),
    "a traced scale": lambda call: isinstance(call.get("scale"), jax.core.Tracer),
    "a scale that is not positive": lambda call: isinstance(call.get("scale"), int | float) and call["scale"] <= 0,
    "query_seq_lengths": _given("query_seq_lengths"),
    "key_value_seq_lengths": _given("key_value_seq_lengths"),
    "segment_ids": _given("segment_ids"),
    "soft_cap": _given("soft_cap"),
    "sinks": _given("sinks"),
    "score_mod": _given("score_mod"),
    "mask_mod": _given("mask_mod"),
    "dropout": lambda call: call.get("dropout_rate", 0) > 0,
}
"""For `dot_product_attention`. The kernels of `attention_with_weights` take everything."""


@functools.cache
def has_gpu():
    return jax.default_backend() == "gpu" and "cuda" in jax.devices()[0].client.platform_version.lower()


def is_simulated(implementation):
    return implementation != "xla" and not has_gpu()


def bind(implementation):
    """`dot_product_attention` on one implementation. For a feature in the table it checks the refusal, then skips."""

    def attend(query, key, value, bias=None, mask=None, **options):
        call = {"query": query, "key": key, "value": value, "bias": bias, "mask": mask, **options}
        run = functools.partial(jaxattn.dot_product_attention, **call, implementation=implementation)
        missing = [feature for feature, is_used in NOT_YET_IN_KERNELS.items() if is_used(call)]
        if implementation == "xla" or not missing:
            return run()
        with pytest.raises(ValueError, match=f"implementation='{implementation}' cannot run this call"):
            jaxattn.explain(run, target=None if has_gpu() else "sm_90")
        pytest.skip(f"no kernel takes {', '.join(missing)} yet")

    return attend
