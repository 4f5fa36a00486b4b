"""Makes a `Model` from a Hugging Face folder, from a GGUF file, or at random. A bad file raises `ValueError`."""

import json
import math
import pathlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn import gguf
from llama.model import Config, Model, Weights

# These map GGUF's tensor names to Hugging Face's.
_OUTER_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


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
    for key, known in {"model_type": "llama", "hidden_act": "silu"}.items():
        if settings.get(key, known) != known:
            raise ValueError(f"{settings.path} has {key} = {settings[key]!r}, and only {known!r} is supported")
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
    )
    rope = {"rope_theta": settings.get("rope_theta", 1e4)}
    rope |= settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    frequencies = _scaled(_frequencies(rope["rope_theta"], config.head_dim), _Required(settings.path, rope))

    names = dict(_OUTER_NAMES)
    for i in range(config.layers):
        names |= {f"blk.{i}.{ours}": f"model.layers.{i}.{theirs}" for ours, theirs in _LAYER_NAMES.items()}
    tensors = {name: x for name, x in _read_safetensors(folder).items() if not name.endswith(".inv_freq")}
    return _assemble(config, frequencies, _Required(folder, tensors), dtype, names)


def from_gguf(path: pathlib.Path, metadata: dict[str, Any], dtype: str) -> Model:
    settings = _Required(path, metadata)
    if (architecture := settings["general.architecture"]) != "llama":
        raise ValueError(f"{path} has the architecture {architecture!r}, and only 'llama' is supported")
    heads = settings["llama.attention.head_count"]
    stops = (settings.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    config = Config(
        layers=settings["llama.block_count"],
        heads=heads,
        kv_heads=settings.get("llama.attention.head_count_kv", heads),
        head_dim=settings.get("llama.attention.key_length", settings["llama.embedding_length"] // heads),
        norm_epsilon=settings["llama.attention.layer_norm_rms_epsilon"],
        interleaved_pairs=True,
        context=settings["llama.context_length"],
        stop_tokens=tuple(token for token in stops if token is not None),
    )
    if settings.get("llama.rope.dimension_count", config.head_dim) != config.head_dim:
        raise ValueError(f"{path} rotates only a part of each head, which is not supported")
    # As in llama.cpp, a factor without a type is linear, older files have another key for it, and 0 means none.
    factor = settings.get("llama.rope.scaling.factor", settings.get("llama.rope.scale_linear")) or 1
    rope = {"type": settings.get("llama.rope.scaling.type", "linear"), "factor": factor}
    frequencies = _frequencies(settings.get("llama.rope.freq_base", 1e4), config.head_dim)
    frequencies = _scaled(frequencies, _Required(path, rope))
    tensors = _Required(path, gguf.load(path))
    frequencies /= np.asarray(tensors.pop("rope_freqs.weight", 1))  # GGUF stores Llama 3's RoPE scaling here.
    return _assemble(config, frequencies, tensors, dtype, {})


def at_random(dtype: str, layers: int = 30) -> Model:
    """Returns a model with random weights in the shapes of SmolLM2-135M."""
    config = Config(
        layers=layers,
        heads=9,
        kv_heads=3,
        head_dim=64,
        norm_epsilon=1e-5,
        interleaved_pairs=False,
        context=8192,
        stop_tokens=(),
    )
    rng, width, hidden = np.random.default_rng(0), 576, 1536

    def matrix(outputs: int, inputs: int) -> jax.Array:
        return jnp.asarray(((rng.random((outputs, inputs), np.float32) - 0.5) * inputs**-0.5).astype(jnp.dtype(dtype)))

    def layer() -> Weights:
        outputs = {"attn_q": width, "attn_k": 192, "attn_v": 192, "attn_output": width}
        weights = {
            name: matrix(size, width) for name, size in (outputs | {"ffn_gate": hidden, "ffn_up": hidden}).items()
        }
        return weights | {"ffn_down": matrix(width, hidden), "attn_norm": gain, "ffn_norm": gain}

    gain, frequencies = jnp.ones(width, dtype), jnp.asarray(_frequencies(1e5, config.head_dim), jnp.float32)
    return Model(config, frequencies, matrix(49152, width), [layer() for _ in range(layers)], gain, None)


def _assemble(config: Config, frequencies: np.ndarray, tensors: _Required, dtype: str, names: dict[str, str]) -> Model:
    """Builds a model that uses all of `tensors`. `names` translates GGUF's names to those of `tensors`."""

    def key(name: str) -> str:
        return f"{names.get(name, name)}.weight"

    def take(name: str) -> Any:
        x = tensors[key(name)]
        del tensors[key(name)]
        return x if isinstance(x, gguf.QuantizedMatrix) else x.astype(dtype)

    layers = [{name: take(f"blk.{i}.{name}") for name in _LAYER_NAMES} for i in range(config.layers)]
    output = take("output") if key("output") in tensors else None
    model = Model(
        config, jnp.asarray(frequencies, jnp.float32), take("token_embd"), layers, take("output_norm"), output
    )
    if tensors:
        raise ValueError(f"{tensors.path} has tensors that a plain Llama has no use for, such as {min(tensors)}")
    return model


def _frequencies(base: float, head_dim: int) -> np.ndarray:
    return base ** (-np.arange(0, head_dim, 2) / head_dim)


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
