"""Trains a small GPT on the bytes of a text file, with jaxattn's attention or with JAX's own.

    python examples/train.py
    python examples/train.py --text book.txt --attention jax.nn

Runs with equal seeds see the same weights and batches, so their losses can be compared step by step.
"""

import argparse
import dataclasses
import functools
import math
import pathlib
import pydoc_data.topics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxattn

VOCABULARY = 256  # Tokens are bytes, so the text's encoding does not matter.
UNTIMED_STEPS = 2  # The first step compiles, and so may the second, once the weights have their final placement.

Weights = dict[str, Any]
Attention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    steps: int
    batch: int
    length: int
    layers: int
    heads: int
    head_dim: int
    dtype: str

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


CPU = Config(steps=150, batch=8, length=128, layers=2, heads=4, head_dim=16, dtype="float32")
ACCELERATOR = Config(steps=300, batch=8, length=2048, layers=4, heads=4, head_dim=128, dtype="bfloat16")


def choose_attention(name: str, dtype: str) -> Attention:
    if name == "jax.nn":
        has_cudnn = "NVIDIA" in jax.local_devices()[0].device_kind and dtype != "float32"
        return functools.partial(
            jax.nn.dot_product_attention, is_causal=True, implementation="cudnn" if has_cudnn else "xla"
        )
    implementation = None if name == "jaxattn" else cast(jaxattn.Implementation, name)
    return functools.partial(jaxattn.dot_product_attention, is_causal=True, implementation=implementation)


def initial_weights(config: Config, rng: np.random.Generator) -> Weights:
    def matrix(rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
        return rng.standard_normal((rows, columns), np.float32) * (gain / math.sqrt(rows))

    width, residual_gain = config.width, (2 * config.layers) ** -0.5
    layers = [
        {
            "qkv": matrix(width, 3 * width),
            "out": matrix(width, width, residual_gain),
            "up": matrix(width, 4 * width),
            "down": matrix(4 * width, width, residual_gain),
        }
        for _ in range(config.layers)
    ]
    embedding = rng.standard_normal((VOCABULARY, width), np.float32)
    return {"embedding": embedding, "layers": layers, "logits": matrix(width, VOCABULARY, 0.1)}


def normalise(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    """Applies the rotary position embedding (RoPE) to `[batch, length, heads, head_dim]`."""
    length, pairs = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * 10000 ** (-jnp.arange(pairs) / pairs)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def loss_of(weights: Weights, tokens: jax.Array, config: Config, attention: Attention) -> jax.Array:
    """The mean cross-entropy of each token given those before it."""
    weights = jax.tree.map(lambda w: w.astype(config.dtype), weights)
    # The embedding is a one-hot matmul, because a lookup's gradient would be summed in bfloat16 and in no fixed order.
    x = jax.nn.one_hot(tokens[:, :-1], VOCABULARY, dtype=config.dtype) @ weights["embedding"]
    for layer in weights["layers"]:
        qkv = (normalise(x) @ layer["qkv"]).reshape(*x.shape[:2], 3 * config.heads, config.head_dim)
        query, key, value = jnp.split(qkv, 3, axis=2)
        x += attention(rotate(query), rotate(key), value).reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(normalise(x) @ layer["up"]) @ layer["down"]
    logits = (normalise(x) @ weights["logits"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train(
    text: np.ndarray, config: Config, attention: Attention, *, use_pmap: bool, seed: int, log_every: int
) -> list[float]:
    """Prints progress, and returns the loss of every step."""
    rng = np.random.default_rng(seed)
    peak_rate = 0.5 / config.width
    schedule = optax.warmup_cosine_decay_schedule(peak_rate / 10, peak_rate, config.steps // 10, config.steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))

    def step(weights: Weights, state: Any, tokens: jax.Array) -> tuple[Weights, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, tokens, config, attention)
        if use_pmap:
            loss, gradients = jax.lax.pmean((loss, gradients), "devices")
        updates, state = optimiser.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    def next_batch() -> np.ndarray:
        starts = rng.integers(len(text) - config.length, size=config.batch)
        tokens = np.lib.stride_tricks.sliding_window_view(text, config.length + 1)[starts].astype(np.int32)
        return tokens.reshape(jax.local_device_count(), -1, config.length + 1) if use_pmap else tokens

    run_step: Any = jax.pmap(step, "devices", in_axes=(None, None, 0), out_axes=None) if use_pmap else jax.jit(step)
    weights = initial_weights(config, rng)
    state = jax.jit(optimiser.init)(weights)
    print(f"{sum(w.size for w in jax.tree.leaves(weights)):,} parameters; {config}")
    print(jaxattn.explain(run_step, weights, state, next_batch()), flush=True)

    losses, speed, start = [], "", 0.0
    for done in range(1, config.steps + 1):
        weights, state, loss = run_step(weights, state, next_batch())
        losses.append(loss)
        if done == UNTIMED_STEPS:
            jax.block_until_ready(weights)
            start = time.perf_counter()
        if done in (1, config.steps) or done % log_every == 0:
            jax.block_until_ready(weights)
            if done > UNTIMED_STEPS:
                tokens = (done - UNTIMED_STEPS) * config.batch * config.length
                speed = f"  {tokens / (time.perf_counter() - start):12,.0f} tokens/s"
            print(f"step {done:5}  loss {float(loss):.4f}{speed}", flush=True)
    return [float(loss) for loss in losses]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but is {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=pathlib.Path, metavar="FILE", help="default: Python's language reference")
    parser.add_argument(
        "--attention",
        choices=["jaxattn", "jax.nn", "cuda", "cuda_sm80", "xla"],
        default="jaxattn",
        help="jaxattn's best (the default), jax.nn's (cuDNN on a GPU), or one of jaxattn's implementations by name",
    )
    parser.add_argument("--pmap", action="store_true", help="use pmap even on one device; with several it always is")
    parser.add_argument("--seed", type=positive, default=1, metavar="N")
    parser.add_argument("--log-every", type=positive, default=25, metavar="N", help="steps between lines of output")
    for name, small in dataclasses.asdict(CPU).items():
        kind: Any = {"choices": ["float32", "bfloat16"]} if name == "dtype" else {"type": positive, "metavar": "N"}
        defaults = f"default: {small} on a CPU, otherwise {getattr(ACCELERATOR, name)}"
        parser.add_argument(f"--{name.replace('_', '-')}", help=defaults, **kind)
    return parser


def main(argv: Sequence[str]) -> list[float]:
    parser = make_parser()
    args = parser.parse_args(argv)
    devices = jax.local_devices()
    default = CPU if devices[0].platform == "cpu" else ACCELERATOR
    default = dataclasses.replace(default, batch=math.ceil(default.batch / len(devices)) * len(devices))
    config = Config(**{name: getattr(args, name) or value for name, value in dataclasses.asdict(default).items()})
    if config.batch % len(devices):
        parser.error(f"--batch must be a multiple of the {len(devices)} devices, but is {config.batch}")
    if config.head_dim % 2:
        parser.error(f"--head-dim must be even for the rotary embedding, but is {config.head_dim}")
    try:
        text = args.text.read_bytes() if args.text else "\n".join(pydoc_data.topics.topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(text) <= config.length:
        size = f"has {len(text)} bytes" if text else "is empty"
        parser.error(f"{args.text or 'the text'} {size}, and --length {config.length} needs {config.length + 1} bytes")

    use_pmap = args.pmap or len(devices) > 1
    print(f"{len(text):,} bytes of text; {'pmap' if use_pmap else 'jit'} on {len(devices)} x {devices[0].device_kind}")
    tokens, attention = np.frombuffer(text, np.uint8), choose_attention(args.attention, config.dtype)
    return train(tokens, config, attention, use_pmap=use_pmap, seed=args.seed, log_every=args.log_every)


if __name__ == "__main__":
    main(sys.argv[1:])
