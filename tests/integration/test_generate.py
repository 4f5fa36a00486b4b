"""examples/generate.py, on a tiny model that the tests write."""

import json
import pathlib
import re
import sys

import jax
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support import ROOT
from tests.support.quants import random_bytes

gguf, safetensors = pytest.importorskip("gguf"), pytest.importorskip("safetensors.numpy")
pytest.importorskip("tokenizers")
sys.path.append(str(ROOT / "examples"))  # As when it runs as a script.

from llama import checkpoints, vocabulary  # noqa: E402

from examples import generate  # noqa: E402

LAYERS, HEADS, KV_HEADS, HEAD_DIM, MODEL_DIM, HIDDEN, BASE = 2, 4, 2, 16, 64, 256, 500.0
TOKENS = ["<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz12Ġ", "ab", "Ġab", "12"]  # Byte-level BPE writes a space as Ġ.
MERGES = ["a b", "Ġ ab", "1 2"]
PIECES = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
PROMPTS = ["x", "the quick brown fox jumps", "twelve letters"]  # The third grows into its second page.
SHAPES = {
    "attn_q": ("self_attn.q_proj", HEADS * HEAD_DIM, MODEL_DIM, "Q5_0"),
    "attn_k": ("self_attn.k_proj", KV_HEADS * HEAD_DIM, MODEL_DIM, "Q5_0"),
    "attn_v": ("self_attn.v_proj", KV_HEADS * HEAD_DIM, MODEL_DIM, "Q5_0"),
    "attn_output": ("self_attn.o_proj", MODEL_DIM, HEADS * HEAD_DIM, "Q5_0"),
    "ffn_gate": ("mlp.gate_proj", HIDDEN, MODEL_DIM, "Q5_0"),
    "ffn_up": ("mlp.up_proj", HIDDEN, MODEL_DIM, "Q5_0"),
    "ffn_down": ("mlp.down_proj", MODEL_DIM, HIDDEN, "Q6_K"),
}


class Tiny:
    """One model, as Hugging Face's float32 tensors and as GGUF's quantised ones."""

    def __init__(self):
        self.floats, self.quantized = {}, {}
        self.add_matrix("model.embed_tokens", "token_embd", len(TOKENS), MODEL_DIM, "Q8_0")
        self.add_matrix("lm_head", "output", len(TOKENS), MODEL_DIM, "Q8_0")
        self.add_gain("model.norm", "output_norm")
        for i in range(LAYERS):
            self.add_gain(f"model.layers.{i}.input_layernorm", f"blk.{i}.attn_norm")
            self.add_gain(f"model.layers.{i}.post_attention_layernorm", f"blk.{i}.ffn_norm")
            for name, (theirs, *rest) in SHAPES.items():
                self.add_matrix(f"model.layers.{i}.{theirs}", f"blk.{i}.{name}", *rest)

    def add_gain(self, theirs, name):
        gain = np.random.default_rng(len(self.floats)).uniform(0.5, 1.5, MODEL_DIM).astype(np.float32)
        self.floats[f"{theirs}.weight"], self.quantized[f"{name}.weight"] = gain, (gain, None)

    def add_matrix(self, theirs, name, outputs, inputs, qtype):
        kind = gguf.GGMLQuantizationType[qtype]
        data = random_bytes(qtype, (outputs, inputs), len(self.floats), 4 / inputs**0.5 / (8 if qtype == "Q6_K" else 1))
        self.floats[f"{theirs}.weight"] = gguf.dequantize(data, kind)
        if name.endswith(("attn_q", "attn_k")):  # GGUF makes neighbours of channels i and i + HEAD_DIM / 2.
            data = data.reshape(-1, 2, HEAD_DIM // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        self.quantized[f"{name}.weight"] = data, kind

    def next_token(self, tokens):
        """The greedy next token, computed in float64 from the whole sequence with no KV cache."""
        w = {name.removesuffix(".weight"): x.astype(np.float64) for name, x in self.floats.items()}
        turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * BASE ** -np.linspace(0, 1, HEAD_DIM // 2, False))

        def norm(x, name):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

        def heads(x):
            x = x.reshape(len(tokens), -1, HEAD_DIM)
            return x.repeat(HEADS // x.shape[1], 1)

        x = w["model.embed_tokens"][tokens]
        for layer in (f"model.layers.{i}." for i in range(LAYERS)):
            h = norm(x, layer + "input_layernorm")
            q, k, v = (heads(h @ w[f"{layer}self_attn.{name}_proj"].T) for name in "qkv")
            q, k = ((y[..., : HEAD_DIM // 2] + 1j * y[..., HEAD_DIM // 2 :]) * turns for y in (q, k))
            p = np.tril(np.exp(np.einsum("thd,shd->hts", q, k.conj()).real / HEAD_DIM**0.5))
            out = np.einsum("hts,shd->thd", p / p.sum(-1, keepdims=True), v).reshape(len(tokens), -1)
            x = x + out @ w[layer + "self_attn.o_proj"].T
            h = norm(x, layer + "post_attention_layernorm")
            gate, up = (h @ w[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].T
        return int((w["lm_head"] @ norm(x[-1], "model.norm")).argmax())

    def continuation(self, text, count, stop):
        tokens = [TOKENS.index(letter) for letter in text.replace(" ", "Ġ")]
        while len(tokens) < len(text) + count and (token := self.next_token(tokens)) != stop:
            tokens.append(token)
        return tokens[len(text) :]

    def write_folder(self, folder, extra=(), **changes):
        config = {
            "model_type": "llama",
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "hidden_size": MODEL_DIM,
            "rms_norm_eps": 1e-5,
            "rope_theta": BASE,
            "max_position_embeddings": 64,
        }
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
        words = {"type": "BPE", "vocab": {token: i for i, token in enumerate(TOKENS)}, "merges": MERGES}
        tokenizer = {"version": "1.0", "model": words, "pre_tokenizer": byte_level, "decoder": byte_level}
        (folder / "config.json").write_text(json.dumps(config | changes))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        safetensors.save_file(self.floats | dict(extra), folder / "model.safetensors")
        return str(folder)

    def write_gguf(self, path, architecture="llama", splitter="smollm"):
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_block_count(LAYERS)
        writer.add_head_count(HEADS)
        writer.add_head_count_kv(KV_HEADS)
        writer.add_embedding_length(MODEL_DIM)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_freq_base(BASE)
        writer.add_context_length(64)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_list(TOKENS)
        writer.add_token_merges(MERGES)
        for name, (data, kind) in self.quantized.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return str(path)


@pytest.fixture(scope="module")
def tiny():
    return Tiny()


def run(*arguments):
    with jax.default_matmul_precision("highest"):
        return generate.main([*arguments, "--dtype", "float32", "--tokens", "8", *PROMPTS])


@pytest.mark.parametrize("attention", ["jaxattn", "plain"])
def test_greedy_tokens(tiny, tmp_path, capsys, attention):
    stop = tiny.continuation(PROMPTS[0], 4, None)[-1]
    expected = [tiny.continuation(prompt, 8, stop) for prompt in PROMPTS]
    assert min(map(len, expected)) < max(map(len, expected)) == 8
    assert run("--model", tiny.write_folder(tmp_path, eos_token_id=stop), "--attention", attention) == expected
    output = capsys.readouterr().out
    assert PROMPTS[1] + "".join(TOKENS[token] for token in expected[1]).replace("Ġ", " ") in output
    assert ("decode_attention: 2 calls" in output) == (attention == "jaxattn")


def test_gguf(tiny, tmp_path, capsys):
    assert run("--gguf", tiny.write_gguf(tmp_path / "tiny.gguf")) == [tiny.continuation(x, 8, None) for x in PROMPTS]
    assert re.search(rf"gguf.matmul: \d+ calls on {'cuda' if support.has_gpu() else 'xla'}", capsys.readouterr().out)


def test_random(capsys):
    new = generate.main(["--random", "--layers", "1", "--batch", "2", "--tokens", "3"])
    assert np.shape(new) == (2, 3)
    assert re.search(r"decode: 4 tokens in a batch of 2 at [\d,]+ tokens/s", capsys.readouterr().out)


def test_the_loop_ends_when_all_have_stopped(tiny, tmp_path, capsys):
    assert run("--model", tiny.write_folder(tmp_path, eos_token_id=list(range(len(TOKENS))))) == [[], [], []]
    assert "decode: 0 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entries", "text", "expected"),
    [
        ({"pre": "gpt-2"}, "ab ab12</s>", ["ab", "Ġab", "12", "</s>"]),
        ({"pre": "smollm"}, "ab ab12", ["ab", "Ġab", "1", "2"]),
        ({"pre": "llama-bpe", "bos_token_id": 0}, "2212 ab", ["<s>", "2", "2", "1", "2", "Ġab"]),
        (
            {"model": "llama", "tokens": PIECES, "scores": list(range(len(PIECES)))},
            "ab a!",
            ["<s>", "▁", "ab", "▁a", "<0x21>"],
        ),
    ],
    ids=["gpt-2", "smollm", "llama-3", "sentencepiece"],
)
def test_vocabularies_of_gguf_files(entries, text, expected):
    entries = {"model": "gpt2", "tokens": TOKENS, "merges": MERGES, "token_type": [3, 3]} | entries
    tokenizer = vocabulary.from_gguf("file", {f"tokenizer.ggml.{name}": x for name, x in entries.items()})
    assert [entries["tokens"][token] for token in tokenizer.encode(text)] == expected
    assert tokenizer.decode(tokenizer.encode(text)) == text.removesuffix("</s>")


def test_llama_3_slows_the_long_wavelengths(tiny, tmp_path):
    scaling = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
    tiny.write_folder(tmp_path, rope_scaling={"rope_type": "llama3", **scaling})
    slowed = checkpoints.from_folder(tmp_path, "float32").frequencies / BASE ** -np.linspace(0, 1, 8, False)
    # The third channel turns 2.154 times in 64 positions.
    np.testing.assert_allclose(slowed, [1, 1, 1 / 8 + 7 / 8 * 1.154 / 3, *[1 / 8] * 5], rtol=1e-3)


@pytest.mark.parametrize("key", ["llama.rope.scaling.factor", "llama.rope.scale_linear"])
def test_a_factor_without_a_type_slows_every_wavelength(tiny, tmp_path, key):
    path = pathlib.Path(tiny.write_gguf(tmp_path / "model.gguf"))
    model = checkpoints.from_gguf(path, jaxattn.gguf.metadata(path) | {key: 4.0}, "float32")
    np.testing.assert_allclose(model.frequencies, BASE ** -np.linspace(0, 1, 8, False) / 4, rtol=1e-6)


def cut(path):
    pathlib.Path(path).write_bytes(pathlib.Path(path).read_bytes()[:-500])
    return str(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda tiny, at: ["--model", str(at / "absent")], "neither a folder nor a name"),
        (lambda tiny, at: ["--model", str(at)], "No such file.*config.json"),
        (lambda tiny, at: ["--model", tiny.write_gguf(at / "m.gguf")], "with --gguf"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, model_type="gpt2")], "model_type = 'gpt2'"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, num_hidden_layers=3)], "lacks model.layers.2"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, {"q.bias": np.ones(1)})], "no use for, such as q.bias"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, rope_scaling={"type": "yarn"})], "by 'yarn'"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), "--tokens", "60"], "would pass the model's 64"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), "a", ""], "prompt 2 is empty"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), cut(at / "model.safetensors")], "truncated"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), cut(at / "config.json")], "config.json is not a JSON"),
        (lambda tiny, at: ["--gguf", str(at / "absent")], "No such file"),
        (lambda tiny, at: ["--gguf", cut(tiny.write_gguf(at / "m.gguf"))], "truncated"),
        (lambda tiny, at: ["--gguf", tiny.write_gguf(at / "m.gguf", "qwen2")], "architecture 'qwen2'"),
        (lambda tiny, at: ["--gguf", tiny.write_gguf(at / "m.gguf", splitter="novel")], "novel.*pass --tokenizer"),
        (lambda tiny, at: ["--random", "hello"], "makes up its own prompts"),
    ],
)
def test_bad_arguments(tiny, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        generate.main(arguments(tiny, tmp_path))
    assert re.search(message, capsys.readouterr().err.partition("error:")[2])
