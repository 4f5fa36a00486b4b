"""The public functions' annotations: what mypy tells a user, and that the overloads match the real signatures."""

import gc
import inspect
import sys
import typing

import pytest

import jaxattn
from jaxattn import Implementation
from jaxattn._ops import options
from tests.support import ROOT

# Each `type: ignore` marks an error that mypy must report, since an unused one is an error too.
PROGRAM = """
from typing import assert_type

import jax
import numpy as np

import jaxattn
from jaxattn import gguf
from jaxattn.equinox import MultiheadAttention
from jaxattn.flax import attention_fn

Pair = tuple[jax.Array, jax.Array]


def results(x: jax.Array, w: gguf.QuantizedMatrix, flag: bool) -> None:
    assert_type(jaxattn.dot_product_attention(x, x, x), jax.Array)
    assert_type(jaxattn.dot_product_attention(x, x, x, x, mask=x, return_residual=False), jax.Array)
    assert_type(jaxattn.dot_product_attention(x, x, x, implementation="cuda", return_residual=True), Pair)
    assert_type(jaxattn.dot_product_attention(x, x, x, q_offset="end", return_residual=flag), jax.Array | Pair)
    assert_type(jaxattn.dot_product_attention(x, x, x, is_causal=x, return_max_logit=True), tuple[jax.Array, ...])
    assert_type(jaxattn.decode_attention(x, x, x, x, local_window_size=(8, None)), jax.Array)
    assert_type(jaxattn.decode_attention(x, x, x, page_table=x, return_residual=True), Pair)
    assert_type(jaxattn.mla_attention(x, x, x, x, x, scale=0.1, segment_ids=(x, x)), jax.Array)
    assert_type(jaxattn.sparse_mla_attention(x, x, x, x, None, x, scale=0.1, return_residual=True), Pair)
    assert_type(jaxattn.mla_decode(x, x, x, x, scale=0.1), jax.Array)
    assert_type(jaxattn.ring_attention(x, x, x, axis_name="ring", layout="zigzag"), jax.Array)

    assert_type(jaxattn.attention_with_weights(x, x, x), Pair)
    assert_type(jaxattn.merge_attention([x, x], [x, x]), Pair)
    assert_type(jaxattn.mla_decode_partials(x, x, x, x, scale=0.1, num_splits=2), Pair)
    assert_type(jaxattn.update_cache(x, x, 0), jax.Array)
    assert_type(jaxattn.zigzag(x, 2, 0), jax.Array)
    assert_type(jaxattn.unzigzag(np.zeros(4), 2, 0), np.ndarray)
    assert_type(jaxattn.explain(jaxattn.dot_product_attention, x, x, x)[0], jaxattn.Choice)
    assert_type(gguf.matmul(x, w[0], implementation="xla"), jax.Array)
    assert_type(attention_fn(is_causal=True)(x, x, x), jax.Array)
    layer = MultiheadAttention(num_heads=2, query_size=8, key=x)
    assert_type(layer(x, x, x, is_causal=True), jax.Array)


def mistakes(x: jax.Array, w: gguf.QuantizedMatrix, layer: MultiheadAttention) -> None:
    jaxattn.dot_product_attention(x, x, x, implementation="cudnn")  # type: ignore[call-overload]
    jaxattn.dot_product_attention(x, x, x, causal=True)  # type: ignore[call-overload]
    jaxattn.decode_attention(x, x, x, dropout_rate=0.1)  # type: ignore[call-overload]
    jaxattn.mla_attention(x, x, x, x, x, scale=0.1, softcap=30.0)  # type: ignore[call-overload]
    jaxattn.mla_decode(x, x, x, x)  # type: ignore[call-overload]
    jaxattn.ring_attention(x, x, x, axis_name="ring", layout="striped")  # type: ignore[call-overload]
    jaxattn.attention_with_weights(x, x, x, implementation="gpu")  # type: ignore[arg-type]
    jaxattn.update_cache(x, x, 0, pagetable=x)  # type: ignore[call-arg]
    gguf.matmul(x, w, implementation="gpu")  # type: ignore[arg-type]
    attention_fn(implementation="gpu")  # type: ignore[arg-type]
    attention_fn(dropout_rate=0.1)  # type: ignore[call-arg]
    layer(x, x, x, implementation="gpu")  # type: ignore[arg-type]
    layer(x, x, x, causal=True)  # type: ignore[call-arg]
"""

PUBLIC = [getattr(module, name) for module in (jaxattn, jaxattn.gguf) for name in module.__all__]
FUNCTIONS = list(filter(inspect.isfunction, PUBLIC))
WITH_RESIDUAL = [x for x in FUNCTIONS if "return_residual" in inspect.signature(x).parameters]


def keywords(typed_dict):
    """Returns each key's type, and whether it is required."""
    return {name: (x, name in typed_dict.__required_keys__) for name, x in typing.get_type_hints(typed_dict).items()}


def parameters(function):
    """Returns the positional parameters, and the keyword-only ones as `keywords` does, with `**options` unpacked."""
    positional, named = [], {}
    for x in inspect.signature(function).parameters.values():
        if x.kind is x.VAR_KEYWORD:
            named |= keywords(*typing.get_args(x.annotation))
        elif x.kind is x.KEYWORD_ONLY:
            named[x.name] = (x.annotation, x.default is x.empty)
        else:
            positional.append(x)
    return positional, named


@pytest.mark.slow
def test_mypy_checks_a_users_program(tmp_path):
    api = pytest.importorskip("mypy.api")
    pytest.importorskip("equinox")
    program, config = tmp_path / "program.py", tmp_path / "mypy.ini"
    program.write_text(PROGRAM, encoding="utf-8")
    config.write_text(f"[mypy]\nmypy_path = {ROOT}\nfollow_imports = silent\nwarn_unused_ignores = true\n", "utf-8")
    limit, thresholds = sys.getrecursionlimit(), gc.get_threshold()
    try:
        report, errors, status = api.run(["--config-file", str(config), f"--cache-dir={tmp_path}", str(program)])
    finally:  # mypy changes both settings for the whole process.
        sys.setrecursionlimit(limit)
        gc.set_threshold(*thresholds)
    assert status == 0, report + errors


@pytest.mark.parametrize("function", WITH_RESIDUAL, ids=lambda x: x.__name__)
def test_overloads_agree_with_the_signature(function):
    positional, named = parameters(function)
    flags = [(typing.Literal[False], False), (typing.Literal[True], True), (bool, True)]
    with_max_logit = [named | {"return_max_logit": x} for x in flags[1:] if "return_max_logit" in named]
    named.pop("return_max_logit", None)
    overloads = typing.get_overloads(function)
    expected = [*(named | {"return_residual": x} for x in flags), *with_max_logit]
    assert list(map(parameters, overloads)) == [(positional, x) for x in expected]
    results = [inspect.signature(x).return_annotation for x in overloads]
    alone, pair, either = results[:3]
    assert (pair, either) == (tuple[alone, alone], alone | pair)
    assert results[-1] == inspect.signature(function).return_annotation


@pytest.mark.parametrize(
    ("typed_dict", "left_out"),
    [
        (options.MlaExtraOptions, {"scale", "is_causal", "q_offset"}),
        (options.FlaxOptions, {"dropout_rate", "dropout_rng", "dropout_broadcast"}),
        (options.EquinoxOptions, {"mask", "dropout_rate", "dropout_rng"}),
    ],
)
def test_forwarded_options_are_those_of_dot_product_attention(typed_dict, left_out):
    optional = [x for x in inspect.signature(jaxattn.dot_product_attention).parameters.values() if x.default != x.empty]
    left_out = {*left_out, "return_residual", "return_max_logit"}
    expected = {x.name: (x.annotation, False) for x in optional if x.name not in left_out}
    assert keywords(typed_dict) == expected


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda x: x.__name__)
def test_results_and_implementations_are_typed(function):
    signature = inspect.signature(function)
    assert signature.return_annotation not in (typing.Any, signature.empty)
    if "implementation" in signature.parameters:
        assert signature.parameters["implementation"].annotation == Implementation | None
