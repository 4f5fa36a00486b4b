"""Continues a batch of prompts greedily with a Llama, Qwen3 or Qwen3-MoE model, from a paged KV cache.

    python examples/generate.py "The capital of France is" "Once upon a time"
    python examples/generate.py --gguf model-Q4_K_M.gguf "The capital of France is"
    python examples/generate.py --random
    python examples/generate.py --random --shapes qwen3-8b --qtype Q4_K --batch 16

The prompts are prefilled together by `dot_product_attention`. Then one jitted loop decodes all the new tokens, with
`update_cache` and `decode_attention`.
"""

import argparse
import collections
import dataclasses
import functools
import math
import pathlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from llama import checkpoints, random_weights, vocabulary
from llama.model import Model

import jaxattn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SHAPES = "smollm2-135m"
DEFAULT_PROMPTS = (
    "The capital of France is",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "def fibonacci(n):",
)
PAGE_SIZE = 16
TIMED_PREFILLS = 9

Cache = tuple[jax.Array, jax.Array]  # One layer's keys and values.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedAttention:
    """Attention over a paged KV cache, in which each sequence has as many pages of a shared pool as it needs."""

    page_table: np.ndarray
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    """The cache's first two axes: the number of pages and the page size."""
    implementation: jaxattn.Implementation | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def for_sequences(cls, capacities: np.ndarray, implementation: jaxattn.Implementation | None) -> "PagedAttention":
        counts = -(-capacities // PAGE_SIZE)
        is_used = np.arange(counts.max()) < counts[:, None]
        table = np.full(is_used.shape, -1, np.int32)
        table.T[is_used.T] = np.arange(counts.sum())  # Pages go out in the order in which a server would assign them.
        return cls(table, (int(counts.sum()), PAGE_SIZE), implementation)

    def prefill(self, lengths: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, cache: Cache) -> Any:
        out = jaxattn.dot_product_attention(
            query, key, value, is_causal=True, query_seq_lengths=lengths, implementation=self.implementation
        )
        write = functools.partial(jaxattn.update_cache, start=0, lengths=lengths, page_table=self.page_table)
        return out, tuple(map(write, cache, (key, value)))

    def step(self, position: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, cache: Cache) -> Any:
        write = functools.partial(jaxattn.update_cache, start=position, page_table=self.page_table)
        keys, values = map(write, cache, (key, value))
        out = jaxattn.decode_attention(
            query, keys, values, position + 1, page_table=self.page_table, implementation=self.implementation
        )
        return out, (keys, values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainAttention:
    """JAX's own attention, for comparison, over a contiguous KV cache as long as the longest sequence."""

    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def prefill(self, lengths: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, cache: Cache) -> Any:
        out = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return out, tuple(old.at[:, : new.shape[1]].set(new) for old, new in zip(cache, (key, value), strict=True))

    def step(self, position: jax.Array, query: jax.Array, key: jax.Array, value: jax.Array, cache: Cache) -> Any:
        places = jnp.arange(len(position)), position
        keys, values = (old.at[places].set(new[:, 0]) for old, new in zip(cache, (key, value), strict=True))
        return jax.nn.dot_product_attention(query, keys, values, key_value_seq_lengths=position + 1), (keys, values)


Attention = PagedAttention | PlainAttention


def prefill(model: Model, attention: Attention, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Any]:
    """Returns each sequence's first new token, and the KV caches."""
    empty = jnp.zeros((*attention.shape, model.config.kv_heads, model.config.head_dim), model.dtype)
    attend = functools.partial(attention.prefill, lengths)
    states, caches = model.states(prompts, jnp.zeros_like(lengths), [(empty, empty)] * model.config.layers, attend)
    return model.logits(states[jnp.arange(len(lengths)), lengths - 1]).argmax(-1), caches


def decode(count: int, model: Model, attention: Attention, lengths: jax.Array, first: jax.Array, caches: Any) -> Any:
    """Decodes `count` tokens for each sequence, or fewer once all have stopped.

    Returns the number of tokens made, the tokens and the KV caches.
    """

    def is_unfinished(state: Any) -> jax.Array:
        made, tokens, _ = state
        has_stopped = jnp.isin(tokens, jnp.array(model.config.stop_tokens, tokens.dtype)).any(1)
        return (made < count) & ~has_stopped.all()

    def advance(state: Any) -> Any:
        made, tokens, caches = state
        position = lengths + made - 1
        attend = functools.partial(attention.step, position)
        states, caches = model.states(tokens[:, made - 1, None], position, caches, attend)
        return made + 1, tokens.at[:, made].set(model.logits(states[:, 0]).argmax(-1)), caches

    tokens = jnp.full((len(first), count), -1, first.dtype).at[:, 0].set(first)
    return jax.lax.while_loop(is_unfinished, advance, (1, tokens, caches))


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    results = jax.block_until_ready(function(*args))
    return results, time.perf_counter() - began


def generate(
    model: Model, prompts: list[list[int]], count: int, attention_name: str, warm_up: bool = False
) -> list[list[int]]:
    """Returns each prompt's new tokens, up to its first stop token.

    Prints the speed, which includes set-up time unless `warm_up` is set.
    """
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    padded = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32)
    attention: Attention
    if attention_name == "plain":
        attention = PlainAttention((len(prompts), int(lengths.max()) + count))
    else:
        named = None if attention_name == "jaxattn" else cast(jaxattn.Implementation, attention_name)
        attention = PagedAttention.for_sequences(lengths + count, named)

    start = jax.jit(prefill).trace(model, attention, padded, lengths)
    decode_all, state = functools.partial(decode, count), (model, attention, lengths, *start.out_info)
    loop = jax.jit(decode_all, donate_argnums=4).trace(*state)
    choices = jaxattn.explain(prefill, model, attention, padded, lengths) + jaxattn.explain(decode_all, *state)
    for (op, implementation), calls in collections.Counter((x.op, x.implementation) for x in choices).items():
        print(f"{op}: {calls} calls on {implementation}", flush=True)
    run_prefill = functools.partial(start.lower().compile(), model, attention, padded, lengths)
    run_decode = functools.partial(loop.lower().compile(), model, attention, lengths)

    (first, caches), prefill_seconds = timed(run_prefill)
    (made, tokens, _), decode_seconds = timed(run_decode, first, caches)
    if warm_up:
        decode_seconds = timed(run_decode, *jax.block_until_ready(run_prefill()))[1]
        # A program's first calls, and any that need new memory, can take many times as long as a short prefill.
        prefill_seconds = statistics.median(timed(run_prefill)[1] for _ in range(TIMED_PREFILLS))
    decoded = (int(made) - 1) * len(prompts)
    print(f"prefill: {lengths.sum():,} tokens at {lengths.sum() / prefill_seconds:,.0f} tokens/s")
    print(f"decode: {decoded:,} tokens in a batch of {len(prompts)} at {decoded / decode_seconds:,.0f} tokens/s")

    def until_stop(row: list[int]) -> list[int]:
        return row[: min((row.index(token) for token in model.config.stop_tokens if token in row), default=None)]

    return [until_stop(row) for row in tokens.tolist()]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, but is {text!r}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="default: three short ones")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model", default=DEFAULT_MODEL, help="a folder, or a name on the Hugging Face Hub (default: %(default)s)"
    )
    source.add_argument("--gguf", type=pathlib.Path, metavar="FILE", help="or any part of a split one; stays quantised")
    source.add_argument("--random", action="store_true", help="time a model with random weights; needs no files")
    parser.add_argument("--tokenizer", metavar="MODEL", help="a folder or a name, in place of the model's own")
    parser.add_argument("--tokens", type=positive, default=32, metavar="N", help="new tokens for each (default: 32)")
    parser.add_argument("--batch", type=positive, default=8, metavar="N", help="prompts for --random (default: 8)")
    parser.add_argument("--layers", type=positive, metavar="N", help="for --random (default: as in --shapes)")
    parser.add_argument(
        "--shapes", choices=random_weights.SHAPES, type=str.lower, help=f"for --random (default: {DEFAULT_SHAPES})"
    )
    parser.add_argument(
        "--qtype", choices=random_weights.BLOCKS, type=str.upper, help="quantises the matrices of --random"
    )
    parser.add_argument(
        "--attention",
        choices=["jaxattn", "plain", "cuda", "cuda_sm80", "xla"],
        default="jaxattn",
        help="jaxattn's best (the default), jax.nn's on a cache without pages, or one of jaxattn's by name",
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: float32 on a CPU, otherwise bfloat16"
    )
    return parser


def load(args: argparse.Namespace, dtype: str) -> tuple[Model, vocabulary.Tokenizer]:
    chosen = args.tokenizer and vocabulary.from_folder(checkpoints.find_folder(args.tokenizer, ["tokenizer.json"]))
    if args.gguf:
        metadata = jaxattn.gguf.metadata(args.gguf)
        return checkpoints.from_gguf(args.gguf, metadata, dtype), chosen or vocabulary.from_gguf(args.gguf, metadata)
    folder = checkpoints.find_folder(args.model, ["config.json", "tokenizer.json", "model*.safetensors"])
    return checkpoints.from_folder(folder, dtype), chosen or vocabulary.from_folder(folder)


def check_prompts(model: Model, prompts: list[list[int]], count: int) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise ValueError(f"prompt {number} is empty")
        if max(prompt) >= model.embedding.shape[0]:
            raise ValueError(
                f"prompt {number} has token {max(prompt)}, which the model lacks; is the tokenizer its own?"
            )
        if len(prompt) + count > model.config.context:
            raise ValueError(
                f"prompt {number} has {len(prompt)} tokens, and {count} more would pass the model's "
                f"{model.config.context}"
            )


def main(argv: Sequence[str]) -> list[list[int]]:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.random and (args.prompts or args.tokenizer):
        parser.error("--random makes up its own prompts; --batch says how many")
    if not args.random and (args.shapes or args.qtype):
        parser.error("--shapes and --qtype go with --random")
    device = jax.local_devices()[0]
    dtype = args.dtype or ("float32" if device.platform == "cpu" else "bfloat16")
    try:
        if args.random:
            shapes = random_weights.SHAPES[args.shapes or DEFAULT_SHAPES]
            shapes = dataclasses.replace(shapes, layers=args.layers or shapes.layers)
            model, tokenizer, rng = random_weights.make(shapes, dtype, args.qtype), None, np.random.default_rng(0)
            sizes = (math.ceil(64 * (i + 1) / args.batch) for i in range(args.batch))
            prompts = [rng.integers(model.embedding.shape[0], size=size).tolist() for size in sizes]
        else:
            model, tokenizer = load(args, dtype)
            prompts = [tokenizer.encode(text) for text in args.prompts or DEFAULT_PROMPTS]
        check_prompts(model, prompts, args.tokens)
        size = sum(x.nbytes for x in jax.tree.leaves(model))
        print(f"{model.config.layers} layers in {size / 1e6:,.1f} MB; {dtype} on {device.device_kind}", flush=True)
        new = generate(model, prompts, args.tokens, args.attention, warm_up=args.random)
    except ImportError as error:
        parser.error(f"{error}; install jaxattn with its examples extra")
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if tokenizer:
        for prompt, tokens in zip(prompts, new, strict=True):
            print(f"\n{tokenizer.decode(prompt + tokens)}")
    return new


if __name__ == "__main__":
    main(sys.argv[1:])
