"""Continues a batch of prompts greedily with a Llama, Qwen3 or Qwen3-MoE model, from a paged KV cache.

    python examples/generate.py "The capital of France is" "Once upon a time"
    python examples/generate.py --gguf model-Q4_K_M.gguf "The capital of France is"
    python examples/generate.py --random
    python examples/generate.py --random --shapes qwen3-8b --qtype Q4_K --batch 16

The prompts are requests to a continuous-batching engine. Its one compiled step mixes chunks of prompts with decoding,
by `ragged_update_cache` and `ragged_paged_attention`.
"""

import argparse
import collections
import contextlib
import dataclasses
import math
import pathlib
import sys
from collections.abc import Sequence

import jax
import numpy as np
from llama import checkpoints, engine, random_weights, vocabulary
from llama.model import Model

import jaxattn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SHAPES = "smollm2-135m"
DEFAULT_PROMPTS = (
    "The capital of France is",
    "Once upon a time, in a village at the foot of a mountain, there lived",
    "def fibonacci(n):",
)
DEFAULT_SLOTS = 64


def generate(model: Model, prompts: list[list[int]], args: argparse.Namespace) -> list[list[int]]:
    """Returns each prompt's new tokens, up to its first stop token, and prints the speed."""
    named = None if args.attention == "jaxattn" else args.attention
    attention = engine.plain_attention if args.attention == "plain" else engine.paged_attention(named)

    def schedule() -> tuple[list[engine.Request], engine.Scheduler]:
        requests = [engine.Request(prompt, args.tokens) for prompt in prompts]
        return requests, engine.Scheduler(requests, args.slots, args.chunk)

    requests, scheduler = schedule()
    server = engine.Engine(model, attention, scheduler)
    for (op, implementation), calls in collections.Counter((x.op, x.implementation) for x in server.choices).items():
        print(f"{op}: {calls} calls on {implementation}", flush=True)
    if args.random:  # A program's first calls can take many times as long as later ones.
        server.run(schedule()[1])
    report(server.run(scheduler), scheduler.slots)
    return [request.new for request in requests]


def report(steps: list[engine.StepRecord], slots: int) -> None:
    """Prints the speed of the steps that hold any prompt's tokens, and of those that only decode."""

    def speed(tokens: int, steps: list[engine.StepRecord]) -> str:
        return f"{tokens / sum(x.seconds for x in steps) if tokens else 0:,.0f} tokens/s"

    mixed, decoding = [x for x in steps if x.prompt_tokens], [x for x in steps if not x.prompt_tokens]
    read, decoded = sum(x.prompt_tokens for x in mixed), sum(x.new_tokens for x in decoding)
    print(f"prefill: {read:,} tokens in {len(mixed):,} steps at {speed(read, mixed)}")
    print(f"decode: {decoded:,} tokens in a batch of {slots} at {speed(decoded, decoding)}")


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
    parser.add_argument("--chunk", type=positive, metavar="N", help="tokens in a step (default: 64, or 8 on a CPU)")
    parser.add_argument(
        "--slots", type=positive, default=DEFAULT_SLOTS, metavar="N", help="requests at a time (default: %(default)s)"
    )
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
        help="jaxattn's best (the default), jax.nn's on gathered pages, or one of jaxattn's by name",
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
    args.chunk = args.chunk or (8 if device.platform == "cpu" else 64)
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
        # On a GPU, float32 would otherwise be TF32, whose rounding lets the text depend on how the steps fall.
        with jax.default_matmul_precision("highest") if dtype == "float32" else contextlib.nullcontext():
            new = generate(model, prompts, args)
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
