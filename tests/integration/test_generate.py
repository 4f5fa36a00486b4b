"""examples/generate.py, on tiny models that the tests write."""

import collections
import pathlib
import re

import jax
import numpy as np
import pytest

import jaxattn
from tests import support
from tests.support.tiny_models import BASE, MERGES, TOKENS, Tiny

# isort: split
from llama import checkpoints, engine, random_weights, vocabulary

from examples import generate

PIECES = ["</s>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
PROMPTS = ["x", "the quick brown fox jumps", "twelve letters"]  # The third grows into its second page.


@pytest.fixture(scope="module")
def tiny():
    return Tiny()


def run(*arguments):
    return generate.main([*arguments, "--dtype", "float32", "--tokens", "8", *PROMPTS])


@pytest.mark.parametrize("attention", ["jaxattn", "plain"])
def test_greedy_tokens(tiny, tmp_path, capsys, attention):
    stop = tiny.continuation(PROMPTS[0], 4, None)[-1]
    expected = [tiny.continuation(prompt, 8, stop) for prompt in PROMPTS]
    assert min(map(len, expected)) < max(map(len, expected)) == 8
    assert run("--model", tiny.write_folder(tmp_path, eos_token_id=stop), "--attention", attention) == expected
    output = capsys.readouterr().out
    assert PROMPTS[1] + "".join(TOKENS[token] for token in expected[1]).replace("Ġ", " ") in output
    assert ("ragged_paged_attention: 2 calls" in output) == (attention == "jaxattn")


@pytest.mark.sampled
@pytest.mark.parametrize(("chunk", "slots"), [(1, 1), (2, 3), (7, 2)])
def test_the_text_depends_on_neither_chunks_nor_other_requests(tiny, tmp_path, chunk, slots):
    stop = tiny.continuation(PROMPTS[0], 4, None)[-1]
    found = run("--model", tiny.write_folder(tmp_path, eos_token_id=stop), "--chunk", str(chunk), "--slots", str(slots))
    assert found == [tiny.continuation(prompt, 8, stop) for prompt in PROMPTS]


@pytest.mark.parametrize("seed", range(5))
def test_requests_take_turns_with_the_slots_and_pages(seed):
    rng = np.random.default_rng(seed)
    requests = [engine.Request([i] * rng.integers(1, 60), int(rng.integers(1, 20))) for i in range(12)]
    scheduler, samples = engine.Scheduler(requests, 3, int(rng.integers(1, 40))), collections.Counter()
    assert scheduler.pages < sum(request.pages_needed for request in requests)
    for batch, sampling, _ in scheduler.plans():
        in_use = batch.page_table[np.arange(scheduler.max_pages) * engine.PAGE_SIZE < batch.lengths[:, None]]
        assert len(set(in_use)) == len(in_use)
        assert in_use.max() < scheduler.pages
        assert 0 < batch.cu_q_lens[-1] <= scheduler.rows
        samples.update(sampling.values())
    assert samples == {request: request.count for request in requests}


def test_gguf(tiny, tmp_path, capsys):
    assert run("--gguf", tiny.write_gguf(tmp_path / "tiny.gguf")) == [tiny.continuation(x, 8, None) for x in PROMPTS]
    assert re.search(rf"gguf.matmul: \d+ calls on {'cuda' if support.has_gpu() else 'xla'}", capsys.readouterr().out)


@pytest.mark.slow
def test_qwen3_moe_in_several_files(tmp_path):
    tiny = Tiny("qwen3moe", has_experts=True)
    last = tiny.write_gguf(tmp_path / "tiny.gguf", splitter="qwen2", split_max_tensors=10)
    assert last.endswith("00003-of-00003.gguf")
    assert run("--gguf", last) == [tiny.continuation(x, 8, None) for x in PROMPTS]


@pytest.mark.slow
def test_qwen3_from_a_folder(tmp_path):
    tiny = Tiny("qwen3")
    assert run("--model", tiny.write_folder(tmp_path)) == [tiny.continuation(x, 8, None) for x in PROMPTS]


def test_any_end_of_text_stops_a_sequence(tiny, tmp_path):
    path = pathlib.Path(tiny.write_gguf(tmp_path / "model.gguf"))
    keys = {"tokenizer.ggml.tokens": ["a", "<|endoftext|>", "b", "c"], "tokenizer.ggml.eos_token_id": 3}
    assert checkpoints.from_gguf(path, jaxattn.gguf.metadata(path) | keys, "float32").config.stop_tokens == (1, 3)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("smollm2-135m", 0.1345), ("llama-3.2-3b", 3.21), ("qwen3-8b", 8.19), ("qwen3-30b-a3b", 30.5)],
)
def test_random_models_have_the_published_sizes(name, billions):
    model = jax.eval_shape(lambda: random_weights.make(random_weights.SHAPES[name], "bfloat16", None))
    assert model.layers[0].keys() == set(model.config.layer_weights)
    assert sum(x.size for x in jax.tree.leaves(model)) == pytest.approx(billions * 1e9, rel=2e-3)


@pytest.mark.sampled
@pytest.mark.parametrize("qtype", [None, *random_weights.BLOCKS])
def test_random_weights_have_the_deviation_asked_for(qtype):
    w = random_weights._matrix(0, 0.01, (64, 1024), "float32", qtype)
    values = np.asarray(jaxattn.gguf.dequantize(w) if qtype else w)
    assert (values.mean(), values.std()) == pytest.approx((0, 0.01), abs=5e-4)


@pytest.mark.slow
def test_random_quantised_experts(monkeypatch, capsys):
    small = random_weights.Shapes(1, 64, 32, 2, 1, 32, 100, has_qk_norm=True, experts=4, experts_used=2)
    monkeypatch.setitem(random_weights.SHAPES, "small", small)
    new = generate.main(["--random", "--shapes", "small", "--qtype", "q8_0", "--batch", "2", "--tokens", "3"])
    assert np.shape(new) == (2, 3)
    assert re.search(r"gguf.matmul: \d+ calls", capsys.readouterr().out)


def test_random(capsys):
    new = generate.main(["--random", "--layers", "1", "--batch", "2", "--tokens", "3", "--chunk", "64"])
    assert np.shape(new) == (2, 3)
    # The second step has the rest of the second prompt, and the first sequence's second token.
    output = capsys.readouterr().out
    assert re.search(r"prefill: 96 tokens in 2 steps .*\ndecode: 3 tokens in a batch of 2 at [\d,]+ tokens/s", output)


def test_the_loop_ends_when_all_have_stopped(tiny, tmp_path, capsys):
    assert run("--model", tiny.write_folder(tmp_path, eos_token_id=list(range(len(TOKENS))))) == [[], [], []]
    assert "decode: 0 tokens" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("entries", "text", "expected"),
    [
        ({"pre": "gpt-2"}, "ab ab12</s>", ["ab", "Ġab", "12", "</s>"]),
        ({"pre": "smollm"}, "ab ab12", ["ab", "Ġab", "1", "2"]),
        ({"pre": "llama-bpe", "bos_token_id": 0}, "2212 ab", ["<s>", "2", "2", "1", "2", "Ġab"]),
        ({"pre": "qwen2"}, "ab ab12", ["ab", "Ġab", "1", "2"]),
        (
            {"model": "llama", "tokens": PIECES, "scores": list(range(len(PIECES)))},
            "ab a!",
            ["<s>", "▁", "ab", "▁a", "<0x21>"],
        ),
    ],
    ids=["gpt-2", "smollm", "llama-3", "qwen", "sentencepiece"],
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


def changed(keys=(), added=(), removed=()):
    """The arguments for a GGUF file with other keys and tensors."""
    tensors = dict.fromkeys(added, (np.ones(1, np.float32), None)) | dict.fromkeys(removed)
    return lambda tiny, at: ["--gguf", tiny.write_gguf(at / "m.gguf", keys=keys, tensors=tensors)]


def without_second_part(tiny, folder):
    last = tiny.write_gguf(folder / "m.gguf", split_max_tensors=10)
    (folder / "m-00002-of-00003.gguf").unlink()
    return ["--gguf", last]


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
        (lambda tiny, at: ["--model", tiny.write_folder(at, {"q.bias": np.ones(1)})], "has biases, .*q.bias"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, rope_scaling={"type": "yarn"})], "by 'yarn'"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), "--tokens", "60"], "would pass the model's 64"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), "a", ""], "prompt 2 is empty"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), cut(at / "model.safetensors")], "truncated"),
        (lambda tiny, at: ["--model", tiny.write_folder(at), cut(at / "config.json")], "config.json is not a JSON"),
        (lambda tiny, at: ["--gguf", str(at / "absent")], "No such file"),
        (lambda tiny, at: ["--gguf", cut(tiny.write_gguf(at / "m.gguf"))], "truncated"),
        (lambda tiny, at: ["--gguf", tiny.write_gguf(at / "m.gguf", "qwen2")], "architecture 'qwen2'"),
        (lambda tiny, at: ["--gguf", tiny.write_gguf(at / "m.gguf", splitter="novel")], "novel.*pass --tokenizer"),
        (without_second_part, "m-00002-of-00003.gguf is missing"),
        (changed({"general.type": "adapter"}), "no language model.*'adapter'"),
        (changed({"llama.pooling_type": 3}), "an embedding or reranking model"),
        (changed({"llama.attention.head_count_kv": [2, 1]}), "each layer its own number of heads"),
        (changed({"llama.attention.value_length": 8}), "value_length = 8, and only 16"),
        (changed({"llama.rope.scaling.type": "yarn"}), "by 'yarn'"),
        (changed(added=["blk.0.attn_qkv.weight"], removed=["blk.0.attn_q.weight"]), "has fused matrices"),
        (changed(added=["blk.0.ffn_up.0.weight"], removed=["blk.0.ffn_up.weight"]), "a tensor for each expert"),
        (changed(added=["blk.0.ffn_up_shexp.weight"]), "has shared experts"),
        (changed(added=["blk.0.novel.weight"]), "has unknown tensors.*blk.0.novel.weight"),
        (lambda tiny, at: changed(removed=tiny.quantized)(tiny, at), "has no tensors"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, model_type="qwen3_moe")], "experts, .* --gguf"),
        (lambda tiny, at: ["--model", tiny.write_folder(at, use_sliding_window=True)], "use_sliding_window = True"),
        (lambda tiny, at: ["--random", "--qtype", "Q4_K"], "rows of 576 weights are not whole Q4_K blocks"),
        (lambda tiny, at: ["--qtype", "Q4_0"], "go with --random"),
        (lambda tiny, at: ["--random", "hello"], "makes up its own prompts"),
    ],
)
def test_bad_arguments(tiny, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        generate.main(arguments(tiny, tmp_path))
    assert re.search(message, capsys.readouterr().err.partition("error:")[2])
