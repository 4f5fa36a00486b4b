"""examples/generate.py against llama.cpp, on files that llama.cpp quantises and splits.

scripts/install-llama-cpp installs it.
"""

import functools
import itertools
import json
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest

import jaxattn
from tests.support import ROOT
from tests.support.tiny_models import TOKENS, Tiny, finish, gguf

# isort: split
from llama import checkpoints, vocabulary

from examples import generate

find = functools.partial(shutil.which, path=f"{ROOT / '.venv/llama.cpp/bin'}{os.pathsep}{os.environ.get('PATH', '')}")
pytestmark = pytest.mark.skipif(not find("llama-debug"), reason="needs llama.cpp; see scripts/install-llama-cpp")
PROMPT = "the ab quick brown fox 12 jumps"


def llama(tool, *arguments):
    command = [find(f"llama-{tool}"), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "has_experts", "mixture", "qtype"),
    [
        ("llama", False, "Q4_K_M", "Q4_K"),
        ("llama", True, "Q8_0", "Q8_0"),
        ("qwen3", False, "IQ4_XS", "IQ4_XS"),
        ("qwen3moe", True, "MXFP4_MOE", "MXFP4"),
    ],
)
def test_logits_and_greedy_text(tmp_path, architecture, has_experts, mixture, qtype):
    keys = {"tokenizer.ggml.token_type": [3, 3] + [1] * (len(TOKENS) - 2), "tokenizer.ggml.eos_token_id": 1}
    keys["tokenizer.ggml.bos_token_id"] = 0
    tiny, splitter = Tiny(architecture, has_experts), "smollm" if architecture == "llama" else "qwen2"
    source = tiny.write_gguf(tmp_path / "source.gguf", splitter=splitter, keys=keys)
    quantised, exact = tmp_path / "quantised.gguf", tmp_path / "exact.gguf"
    llama("quantize", "--allow-requantize", source, quantised, mixture, 1)
    llama("gguf-split", "--split-max-tensors", 15, quantised, tmp_path / "split")
    # With quantised weights llama.cpp would round the activations to 8 bits, so it gets the same weights in float32.
    llama("quantize", "--allow-requantize", quantised, exact, "F32", 1)
    options = ["-m", exact, "-p", PROMPT, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
    llama("debug", *options, "--save-logits", "--logits-output-dir", tmp_path)
    # This program decodes greedily. llama-completion can too, but on a busy machine its output is sometimes empty.
    text = llama("simple", "-m", exact, "-n", 12, PROMPT)

    part = tmp_path / "split-00002-of-00002.gguf"
    metadata = jaxattn.gguf.metadata(part)
    model, tokenizer = checkpoints.from_gguf(part, metadata, "float32"), vocabulary.from_gguf(part, metadata)
    assert qtype in {getattr(w, "qtype", None) for layer in model.layers for w in layer.values()}
    tokens = tokenizer.encode(PROMPT)
    assert tokens == np.fromfile(tmp_path / "llamacpp-exact-tokens.bin", np.int32).tolist()

    @jax.jit
    def last_logits(model):
        def attend(query, key, value, cache):
            return jaxattn.dot_product_attention(query, key, value, is_causal=True), cache

        states, _ = model.states(np.array([tokens]), np.zeros(1, int), [None] * len(model.layers), attend)
        return model.logits(states[0, -1])

    with jax.default_matmul_precision("highest"):
        expected = np.fromfile(tmp_path / "llamacpp-exact.bin", np.float32)
        np.testing.assert_allclose(last_logits(model), expected, rtol=0, atol=1e-4 * expected.std())
        (new,) = generate.main(["--gguf", str(part), "--dtype", "float32", "--tokens", "12", PROMPT])
    assert PROMPT + "".join(TOKENS[token] for token in new).replace("Ġ", " ") + "\n" == text


@pytest.mark.parametrize("splitter", ["gpt-2", "smollm", "llama-bpe", "qwen2", "deepseek-r1-qwen"])
def test_words_are_split_alike(tmp_path, splitter):
    """Any two neighbouring bytes may merge, so the tokens show where a word ends."""
    text = "I'LL pay  $12345.67, won't I?\r\n\n\t(naïve) 狐狸 x2 ...\n end<|im_end|>a  "
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    letters = {byte: chr(256 + i) for i, byte in enumerate(sorted({*range(256)} - {*printable}))}
    letters |= {byte: chr(byte) for byte in printable}
    pairs = list(dict.fromkeys(itertools.pairwise(letters[byte] for byte in text.encode())))
    tokens = [*letters.values(), *map("".join, pairs), "<|im_end|>"]
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 1) + [3])
    writer.add_token_merges([" ".join(pair) for pair in pairs])
    writer.add_bos_token_id(len(tokens) - 1)
    finish(writer)
    (tmp_path / "text").write_bytes(text.encode())
    expected = json.loads(llama("tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--log-disable"))
    assert vocabulary.from_gguf(path, jaxattn.gguf.metadata(path)).encode(text) == expected
