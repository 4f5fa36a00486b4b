"""Tiny language models for examples/generate.py: their files, and their greedy tokens in float64."""

import json
import sys

import numpy as np
import pytest

from tests.support import ROOT
from tests.support.quants import random_bytes

gguf, safetensors = pytest.importorskip("gguf"), pytest.importorskip("safetensors.numpy")
pytest.importorskip("tokenizers")
sys.path.append(str(ROOT / "examples"))  # As when the example runs as a script.

LAYERS, HEADS, KV_HEADS, MODEL_DIM, HIDDEN, BASE = 2, 4, 2, 64, 256, 500.0
TOKENS = ["<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz12Ġ", "ab", "Ġab", "12"]  # Byte-level BPE writes a space as Ġ.
MERGES = ["a b", "Ġ ab", "1 2"]
EXPERTS, EXPERTS_USED = 6, 3


class Tiny:
    """One model, as Hugging Face's float32 tensors and as GGUF's quantised ones."""

    def __init__(self, architecture="llama", has_experts=False):
        self.architecture, self.has_experts, self.floats, self.quantized = architecture, has_experts, {}, {}
        self.head_dim = 16 if architecture == "llama" else 32  # Qwen3's heads are together wider than the model.
        queries, keys = HEADS * self.head_dim, KV_HEADS * self.head_dim
        stack, suffix = ((EXPERTS,), "_exps") if has_experts else ((), "")
        matrices = {
            "attn_q": ("self_attn.q_proj", (queries, MODEL_DIM), "Q5_0"),
            "attn_k": ("self_attn.k_proj", (keys, MODEL_DIM), "Q5_0"),
            "attn_v": ("self_attn.v_proj", (keys, MODEL_DIM), "Q5_0"),
            "attn_output": ("self_attn.o_proj", (MODEL_DIM, queries), "Q5_0"),
            f"ffn_gate{suffix}": ("mlp.gate_proj", (*stack, HIDDEN, MODEL_DIM), "Q5_0"),
            f"ffn_up{suffix}": ("mlp.up_proj", (*stack, HIDDEN, MODEL_DIM), "Q5_0"),
            f"ffn_down{suffix}": ("mlp.down_proj", (*stack, MODEL_DIM, HIDDEN), "Q6_K"),
        }
        self.add_matrix("model.embed_tokens", "token_embd", (len(TOKENS), MODEL_DIM), "Q8_0")
        self.add_matrix("lm_head", "output", (len(TOKENS), MODEL_DIM), "Q8_0")
        self.add_gain("model.norm", "output_norm")
        for i in range(LAYERS):
            self.add_gain(f"model.layers.{i}.input_layernorm", f"blk.{i}.attn_norm")
            self.add_gain(f"model.layers.{i}.post_attention_layernorm", f"blk.{i}.ffn_norm")
            for name, (theirs, *rest) in matrices.items():
                self.add_matrix(f"model.layers.{i}.{theirs}", f"blk.{i}.{name}", *rest)
            for name in "qk" if architecture != "llama" else "":
                self.add_gain(f"model.layers.{i}.self_attn.{name}_norm", f"blk.{i}.attn_{name}_norm", self.head_dim)
            if has_experts:
                self.add_gain(f"model.layers.{i}.mlp.gate", f"blk.{i}.ffn_gate_inp", (EXPERTS, MODEL_DIM), (-0.2, 0.2))

    def add_gain(self, theirs, name, shape=MODEL_DIM, bounds=(0.5, 1.5)):
        gain = np.random.default_rng(len(self.floats)).uniform(*bounds, shape).astype(np.float32)
        self.floats[f"{theirs}.weight"], self.quantized[f"{name}.weight"] = gain, (gain, None)

    def add_matrix(self, theirs, name, shape, qtype):
        kind = gguf.GGMLQuantizationType[qtype]
        data = random_bytes(qtype, shape, len(self.floats), 4 / shape[-1] ** 0.5 / (8 if qtype == "Q6_K" else 1))
        self.floats[f"{theirs}.weight"] = gguf.dequantize(data, kind)
        # A Llama's GGUF file makes neighbours of the channels i and i + head_dim / 2.
        if name.endswith(("attn_q", "attn_k")) and self.architecture == "llama":
            data = data.reshape(-1, 2, self.head_dim // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        self.quantized[f"{name}.weight"] = data, kind

    def next_token(self, tokens):
        """The greedy next token, computed in float64 from the whole sequence with no KV cache."""
        w = {name.removesuffix(".weight"): x.astype(np.float64) for name, x in self.floats.items()}
        half = self.head_dim // 2
        turns = np.exp(1j * np.arange(len(tokens))[:, None, None] * BASE ** -np.linspace(0, 1, half, False))

        def norm(x, name):
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * w[name]

        def heads(x):
            x = x.reshape(len(tokens), -1, self.head_dim)
            return x.repeat(HEADS // x.shape[1], 1)

        x = w["model.embed_tokens"][tokens]
        for layer in (f"model.layers.{i}." for i in range(LAYERS)):
            h = norm(x, layer + "input_layernorm")
            q, k, v = (heads(h @ w[f"{layer}self_attn.{name}_proj"].T) for name in "qkv")
            if self.architecture != "llama":
                q, k = norm(q, layer + "self_attn.q_norm"), norm(k, layer + "self_attn.k_norm")
            q, k = ((y[..., :half] + 1j * y[..., half:]) * turns for y in (q, k))
            p = np.tril(np.exp(np.einsum("thd,shd->hts", q, k.conj()).real / self.head_dim**0.5))
            out = np.einsum("hts,shd->thd", p / p.sum(-1, keepdims=True), v).reshape(len(tokens), -1)
            x = x + out @ w[layer + "self_attn.o_proj"].T
            h = norm(x, layer + "post_attention_layernorm")
            gate, up = (h @ w[f"{layer}mlp.{name}_proj"].mT for name in ("gate", "up"))
            out = (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].mT
            if self.has_experts:  # Every expert has seen every token, and the less likely ones now get a share of 0.
                shares = np.exp(w[layer + "mlp.gate"] @ h.T)
                shares *= shares >= np.sort(shares, 0)[-EXPERTS_USED]
                out = np.einsum("et,etd->td", shares / shares.sum(0), out)
            x = x + out
        return int((w["lm_head"] @ norm(x[-1], "model.norm")).argmax())

    def continuation(self, text, count, stop):
        tokens = [TOKENS.index(letter) for letter in text.replace(" ", "Ġ")]
        while len(tokens) < len(text) + count and (token := self.next_token(tokens)) != stop:
            tokens.append(token)
        return tokens[len(text) :]

    def write_folder(self, folder, extra=(), **changes):
        config = {
            "model_type": self.architecture,
            "head_dim": self.head_dim,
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

    def write_gguf(self, path, architecture=None, splitter="smollm", keys=(), tensors=(), **options):
        """Returns the path of the last part. In `tensors`, None removes one."""
        writer = gguf.GGUFWriter(path, architecture or self.architecture, **options)
        if self.architecture != "llama":
            writer.add_key_length(self.head_dim)
            writer.add_value_length(self.head_dim)
        if self.has_experts:
            writer.add_expert_count(EXPERTS)
            writer.add_expert_used_count(EXPERTS_USED)
            writer.add_expert_feed_forward_length(HIDDEN)
        writer.add_feed_forward_length(HIDDEN)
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
        for name, value in dict(keys).items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, gguf.GGUFValueType.UINT32 if kind.name == "INT32" else kind)
        for name, entry in (self.quantized | dict(tensors)).items():
            if entry:
                writer.add_tensor(name, entry[0], raw_dtype=entry[1])
        finish(writer)
        return str(writer.format_shard_names(path)[-1])


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
