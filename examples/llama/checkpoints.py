"""Makes a `Model` from a Hugging Face folder or a GGUF file. What cannot be run raises `ValueError` with the cause."""

import functools
import json
import math
import pathlib
import re
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import gguf
from llama.model import Config, Model, rope_frequencies

# These map GGUF's tensor names to Hugging Face's.
_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe")
# What a model has, if one of these is found in the name of a tensor that the example has no use for.
_UNSUPPORTED = {
    r"\.bias$": "biases",
    r"_shexp\.": "shared experts",
    r"attn_qkv|ffn_gate_up": "fused matrices",
    r"ffn_(gate|up|down)\.\d": "the old layout of a tensor for each expert",
    r"scales?(_inv)?$|qweight$|qzeros$": "scales beside its matrices (FP8, NVFP4, AWQ or GPTQ)",
}
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>")
"""As in llama.cpp, these tokens stop a sequence even if the file names another as its end."""


class _Required(dict[str, Any]):
    """A file's entries. Looking up a missing one raises a `ValueError` that names the file."""

    def __init__(self, path: pathlib.Path, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.path = path

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"{self.path} lacks {key}")


def find_folder(name: str, files: list[str]) -> pathlib.Path:
    """Returns `name` if it is a folder. Otherwise downloads `files` of that model from the Hugging Face Hub."""
    if pathlib.Path(name).is_dir():
        return pathlib.Path(name)
    if pathlib.Path(name).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        hint = "; pass a GGUF file with --gguf" if name.lower().endswith(".gguf") else ""
        raise ValueError(f"{name} is neither a folder nor a name such as owner/model{hint}")
    import huggingface_hub

    try:
        return pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The kind of error depends on the HTTP client.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is not a folder, and cannot be downloaded ({cause}); --random needs no files"
        ) from None


def from_folder(folder: pathlib.Path, dtype: str) -> Model:
    settings = _read_json(folder / "config.json")
    kind = settings.get("model_type", "llama")
    if kind in ("qwen3_moe", "mixtral"):
        raise ValueError(f"{settings.path} describes a mixture of experts, which runs only from a file given by --gguf")
    if kind not in ("llama", "qwen3"):
        raise ValueError(f"{settings.path} has model_type = {kind!r}, and only 'llama' and 'qwen3' are supported")
    _check_settings(settings, {"hidden_act": "silu", "use_sliding_window": False})
    heads, stop = settings["num_attention_heads"], settings.get("eos_token_id")
    config = Config(
        layers=settings["num_hidden_layers"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        norm_epsilon=settings["rms_norm_eps"],
        interleaved_pairs=False,
        context=settings["max_position_embeddings"],
        stop_tokens=tuple(stop) if isinstance(stop, list) else () if stop is None else (stop,),
        has_qk_norm=kind == "qwen3",
    )
    rope = {"rope_theta": settings.get("rope_theta", 1e4)}
    rope |= settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    frequencies = _scaled(rope_frequencies(rope["rope_theta"], config.head_dim), _Required(settings.path, rope))

    names = dict(_OUTER_NAMES)
    for i in range(config.layers):
        names |= {f"blk.{i}.{ours}": f"model.layers.{i}.{theirs}" for ours, theirs in _LAYER_NAMES.items()}
    tensors = {name: x for name, x in _read_safetensors(folder).items() if not name.endswith(".inv_freq")}
    used = {f"{names[name]}.weight" for name in _tensor_names(config)}
    for name in sorted(tensors):
        _check_use(folder, used, name)
    return _assemble(config, frequencies, _Required(folder, tensors), dtype, names)


def from_gguf(path: pathlib.Path, metadata: dict[str, Any], dtype: str) -> Model:
    """`path` may be any part of a split model."""
    settings = _Required(path, metadata)
    if (kind := settings.get("general.type", "model")) != "model":
        raise ValueError(f"{path} holds no language model: its general.type is {kind!r}")
    if (arch := settings["general.architecture"]) not in _ARCHITECTURES:
        raise ValueError(f"{path} has the architecture {arch!r}, and only {', '.join(_ARCHITECTURES)} are supported")
    config = _gguf_config(settings, arch)
    # As in llama.cpp, a factor without a type is linear, older files have another key for it, and 0 means none.
    factor = settings.get(f"{arch}.rope.scaling.factor", settings.get(f"{arch}.rope.scale_linear")) or 1
    rope = {"type": settings.get(f"{arch}.rope.scaling.type", "linear"), "factor": factor}
    frequencies = rope_frequencies(settings.get(f"{arch}.rope.freq_base", 1e4), config.head_dim)
    frequencies = _scaled(frequencies, _Required(path, rope))
    # `load` asks about every name before it reads a tensor, so a model is refused without the wait.
    used = {f"{name}.weight" for name in (*_tensor_names(config), "rope_freqs")}
    tensors = _Required(path, gguf.load(path, names=functools.partial(_check_use, path, used)))
    if not tensors:
        raise ValueError(f"{path} has no tensors, only metadata such as a vocabulary")
    frequencies /= np.asarray(tensors.get("rope_freqs.weight", 1))  # GGUF stores Llama 3's RoPE scaling here.
    return _assemble(config, frequencies, tensors, dtype, {})


def _gguf_config(settings: _Required, arch: str) -> Config:
    if settings.get(f"{arch}.pooling_type"):
        raise ValueError(f"{settings.path} is an embedding or reranking model, which generates no text")
    heads = settings[f"{arch}.attention.head_count"]
    kv_heads = settings.get(f"{arch}.attention.head_count_kv", heads)
    if isinstance(heads, list) or isinstance(kv_heads, list):
        raise ValueError(f"{settings.path} gives each layer its own number of heads, which is not supported")
    head_dim = settings.get(f"{arch}.attention.key_length", settings[f"{arch}.embedding_length"] // heads)
    if settings.get(f"{arch}.rope.dimension_count", head_dim) != head_dim:
        raise ValueError(f"{settings.path} rotates only a part of each head, which is not supported")
    supported = {"attention.value_length": head_dim, "attention.causal": True, "rope.scaling.attn_factor": 1}
    _check_settings(settings, {f"{arch}.{key}": value for key, value in supported.items()})
    stops = {settings.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")}
    stops |= {i for i, token in enumerate(settings.get("tokenizer.ggml.tokens", ())) if token in _END_OF_TEXT}
    return Config(
        layers=settings[f"{arch}.block_count"],
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_epsilon=settings[f"{arch}.attention.layer_norm_rms_epsilon"],
        interleaved_pairs=arch == "llama",
        context=settings[f"{arch}.context_length"],
        stop_tokens=tuple(sorted(token for token in stops if token is not None)),
        has_qk_norm=arch != "llama",
        experts_used=settings[f"{arch}.expert_used_count"] if settings.get(f"{arch}.expert_count") else 0,
    )


def _check_settings(settings: _Required, supported: dict[str, Any]) -> None:
    for key, known in supported.items():
        if settings.get(key, known) != known:
            raise ValueError(f"{settings.path} has {key} = {settings[key]!r}, and only {known!r} is supported")


def _tensor_names(config: Config) -> list[str]:
    return [*_OUTER_NAMES, *(f"blk.{i}.{name}" for i in range(config.layers) for name in config.layer_weights)]


def _check_use(path: pathlib.Path, used: Collection[str], name: str) -> bool:
    """Returns True, or refuses a model that has a tensor which would be ignored."""
    if name not in used:
        cause = next((what for pattern, what in _UNSUPPORTED.items() if re.search(pattern, name)), "unknown tensors")
        raise ValueError(f"{path} has {cause}, which this example cannot run; see {name}")
    return True


def _assemble(config: Config, frequencies: np.ndarray, tensors: _Required, dtype: str, names: dict[str, str]) -> Model:
    """`names` translates GGUF's names to those of `tensors`, which are used up."""

    def key(name: str) -> str:
        return f"{names.get(name, name)}.weight"

    def take(name: str) -> Any:
        x = tensors[key(name)]
        del tensors[key(name)]
        return x if isinstance(x, gguf.QuantizedMatrix) or name.endswith("ffn_gate_inp") else x.astype(dtype)

    layers = [{name: take(f"blk.{i}.{name}") for name in config.layer_weights} for i in range(config.layers)]
    output = take("output") if key("output") in tensors else None
    return Model(config, jnp.asarray(frequencies, jnp.float32), take("token_embd"), layers, take("output_norm"), output)


def _scaled(frequencies: np.ndarray, rope: _Required) -> np.ndarray:
    """Applies the RoPE scaling of a model whose context was extended, which lowers its frequencies."""
    kind = rope.get("rope_type", rope.get("type"))
    if kind in (None, "none", "default"):
        return frequencies
    if kind == "linear":
        return frequencies / rope["factor"]
    if kind != "llama3":
        raise ValueError(f"{rope.path} scales its rotary embedding by {kind!r}, which is not supported")
    # Channels that turn often within the original context stay as they are, and those that hardly turn are slowed.
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    return frequencies * np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])


def _read_json(path: pathlib.Path) -> _Required:
    try:
        return _Required(path, json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None


def _read_safetensors(folder: pathlib.Path) -> dict[str, jax.Array]:
    import safetensors.flax

    paths = sorted(folder.glob("model*.safetensors"))
    if not paths:
        raise ValueError(f"{folder} has no model.safetensors")
    tensors: dict[str, jax.Array] = {}
    for path in paths:
        try:
            tensors |= safetensors.flax.load_file(path)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    return tensors
