"""The C that is emitted for modifiers gives JAX's values and derivatives (slopes), on the GPU or in the simulator."""

import functools
import math
import random
import re
import struct
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn
from jaxattn._backends.cuda.runtime import device, handler, nvrtc, sources
from jaxattn._mods import emit, tracing
from jaxattn._plan import Kernel, Launch, Params, Plan, Pointer
from tests import simulator, support
from tests.simulator import build, probe, runtime
from tests.support.compare import normal

POINTS, SLOTS = 256, 96
SCALARS = [np.dtype(np.float32)] + [np.dtype(np.int32)] * 4
TABLE, INTEGERS = jnp.asarray(normal((5, 7))), jnp.arange(-9, 9, dtype=np.int32) * 3

HEADER = '#include "modifiers/strict.cuh"\n'
PARAMS = """
struct Params {
  const float* scores;
  const int* counters;
  float* out;
  const char* captured;
  int offsets[%(slots)d];

  template <typename T, typename Index>
  DEVICE T read(int slot, Index index) const { return reinterpret_cast<const T*>(captured + offsets[slot])[index]; }
};
"""
KERNEL = """
KERNEL(%(points)d, 1) evaluate(PARAMS(Params) p) {
  const int i = thread_index(), *c = p.counters + 4 * i;
  float* out = p.out + 3 * i;
  %(calls)s
}
"""
CALL = """
  out[0] = case%(number)d::score_mod(p, p.scores[i], c[0], c[1], c[2], c[3]);
  out[1] = case%(number)d::score_mod_with_slope(p, p.scores[i], c[0], c[1], c[2], c[3], out[2]);
  out += 3 * %(points)d;
"""


def points():
    rng = np.random.default_rng(0)
    counters = rng.integers(-40, 40, (POINTS, 4), np.int32)
    counters[:4] = [[0, 0, 0, 0], [1, -1, 0, 7], [-7, 2, 7, -2], [3, 3, 3, 3]]
    return normal(POINTS, deviation=2), counters


def emitted(functions):
    """Each function's value, its value beside the slope, and its slope: `[functions, POINTS, 3]`."""
    calls = "".join(CALL % {"number": number, "points": POINTS} for number in range(len(functions)))
    main, out = KERNEL % {"points": POINTS, "calls": calls}, np.zeros((len(functions), POINTS, 3), np.float32)
    return launch(functions, SCALARS, lambda *where: emit.score_mod_code(*where).text, main, points(), out)


def launch(functions, scalars, code_of, main, arguments, out):
    """Runs `main` in one CTA of POINTS threads, with each function's code in a namespace. Returns what it wrote."""
    text, offsets, captured = "", [], b""
    for number, fn in enumerate(functions):
        modifiers, arrays = tracing.trace({"f": (fn, scalars)}, beside={})
        text += f"namespace case{number} {{\n{code_of(modifiers['f'], len(offsets))}}}\n"
        for x in arrays.values():
            offsets.append(len(captured))
            captured += np.asarray(x).tobytes() + bytes(8 - x.nbytes % 8)
    kernel = Kernel("modifiers/bounds.cuh", "evaluate", HEADER, HEADER + text + PARAMS % {"slots": SLOTS} + main)

    inputs = dict(zip(("scores", "counters"), arguments, strict=True)) | {
        "captured": np.frombuffer(captured + b"0", "u1")
    }
    pointers = {8 * i: Pointer(name) for i, name in enumerate(("scores", "counters", "out", "captured"))}
    params = Params(struct.pack(f"<32x{SLOTS}i", *offsets, *[0] * (SLOTS - len(offsets))), pointers, {})
    plan = Plan("flash_forward", inputs, {"out": out}, [Launch(kernel, params, blocks=1, threads=POINTS)])
    if support.has_gpu():
        return np.asarray(handler.run(plan, inputs, device.present_gpu())["out"])
    if not simulator.available():
        pytest.skip("needs a CUDA device or the simulator")
    encoded = plan.encode({kernel: runtime.image(build.kernel_library(*sources.translation_unit(kernel)), probe.GPU)})
    outcome = runtime.Launcher().run(encoded, runtime.Context(probe.GPU), list(inputs.values()), [out])
    assert not outcome.error
    return out


def assert_agree(functions, tolerance):
    """Compares the emitted code of `functions`, a dict by name, with JAX on the CPU."""
    functions = {name: lambda *xs, fn=fn: jnp.asarray(fn(*xs), np.float32) for name, fn in functions.items()}

    def by_jax(score, counters):
        moved = [jax.jvp(lambda s, fn=fn: fn(s, *counters), (score,), (np.float32(1),)) for fn in functions.values()]
        return jnp.array([[value, value, slope] for value, slope in moved])

    expected = jax.jit(jax.vmap(by_jax, out_axes=1))(*jax.device_put(points(), jax.devices("cpu")[0]))
    for name, found, wanted in zip(functions, emitted(list(functions.values())), np.asarray(expected), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, err_msg=name)


# Forms of expressions, by the kind of their result. A capital stands for an expression: F float, I integer, B bool.
# Comparisons and roundings take only exact values, so that an error in the last place cannot flip them.
GRAMMAR = {
    "F": [
        *("(F + F)", "(F - F)", "(F * F)", "(F / (1 + F ** 2))", "(-F)", "abs(F)", "jnp.exp(jnp.tanh(F))"),
        *("jnp.log(1 + abs(F))", "jnp.tanh(F)", "(1 + abs(F)) ** jnp.tanh(F)", "jnp.minimum(F, F)"),
        *("jnp.maximum(F, F)", "jnp.where(B, F, F)", "(I / 16)", "jnp.float32(B)", "TABLE[I, I]", "jax.nn.sigmoid(F)"),
    ],
    "I": [
        *("(I + I)", "(I - I)", "(I * I % 50)", "(I // (I | 1))", "(I % (I | 1))", "(I // -3)", "(I % 7)", "abs(I)"),
        *("jnp.minimum(I, I)", "jnp.maximum(I, I)", "jnp.where(B, I, I)", "(I & I)", "(I ^ I)", "(I >> 2)"),
        *("INTEGERS[I]", "jnp.int32(s * 4)", "jnp.int32(B)", "jnp.clip(I, -5, 9)"),
    ],
    "B": ["(I < I)", "(I >= I)", "(I == I)", "(I != I)", "(s > I / 16)", "(B & B)", "(B | B)", "(B ^ B)", "(~B)"],
}
LEAVES = {"F": ["s", "s", "(0.3 * s)", "(p / 8)"], "I": ["b", "h", "p", "j"], "B": ["(j <= p)", "(s < 0)"]}


def expression(rng, kind, depth):
    form = rng.choice(GRAMMAR[kind] if depth else LEAVES[kind])
    words = form.replace("TABLE", "\0").replace("INTEGERS", "\1")
    grown = "".join(expression(rng, c, rng.randrange(depth)) if c in GRAMMAR else c for c in words)
    return grown.replace("\0", "TABLE").replace("\1", "INTEGERS")


def functions_of(expressions):
    return {text: eval(f"lambda s, b, h, p, j: {text}") for text in expressions}


@pytest.mark.sampled
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.gpu) for seed in range(1, 4))])
@pytest.mark.parametrize(("kind", "tolerance"), [("F", 2e-5), ("I", 0), ("B", 0)])
def test_random_expressions(kind, tolerance, seed):
    rng = random.Random(seed)
    assert_agree(functions_of(expression(rng, kind, 5) for _ in range(40)), tolerance)


def test_integers_at_their_edges():
    expressions = [
        *("p // j", "p % j", "lax.div(p, j)", "lax.rem(p, j)", "jnp.sign(p)", "p ** 3", "~p", "p << j", "p >> j"),
        *("lax.shift_right_logical(p, j) % 999", "lax.population_count(p)", "lax.clz(p)", "p * 2**30 * j % 999"),
        *("(p.astype('int8') * 77) // j.astype('int8')", "p.astype('uint32') % j.astype('uint32') % 999"),
        *("(p * 0 + -(2**31)) // (j | 1) % 999", "abs(p.astype('uint8'))", "(s * 1e9).astype('int32') % 999"),
        *(
            "(s * 99).astype('uint8')",
            "(s / (p * 0)).astype('int16')",
            "jnp.round(p / 2)",
            "jnp.floor(s)",
            "jnp.ceil(s)",
        ),
    ]
    assert_agree(functions_of(expressions), 0)


def test_functions_of_floats():
    expressions = [
        *("jnp.exp(9 * s)", "jnp.exp2(s)", "jnp.expm1(s / 999)", "jnp.log(s)", "jnp.log2(abs(s))", "jnp.log1p(s / 99)"),
        *("jnp.sqrt(s)", "lax.rsqrt(abs(s))", "jnp.sin(s)", "jnp.cos(s + p)", "lax.erf(s)", "s ** -2", "2 ** s"),
        *("s ** (p % 4)", "abs(s) ** 0.3", "jax.nn.softplus(s)", "jax.nn.gelu(s)", "jax.nn.relu(s)", "s / p"),
        *("30 * jnp.tanh(s / 30)", "jnp.clip(s, -1, 2)", "jnp.where(p < j, -jnp.inf, s)", "jnp.maximum(s, jnp.log(s))"),
        *("s.astype('bfloat16')", "s.astype('float16')", "jnp.isnan(jnp.log(s))", "lax.stop_gradient(s) * s"),
        *("jax.nn.gelu(s, approximate=False)", "jnp.log(lax.erfc(s))", "s % 0.75", "s // 0.75", "(p / 4) % (j / 2)"),
        *("jnp.tan(s / 8)", "jnp.sinh(s)", "jnp.cosh(s)", "jnp.cbrt(s)", "jnp.hypot(s, p)", "jnp.fmod(1e9 * p, 0.7)"),
    ]
    assert_agree(functions_of(expressions), 1e-5)


def test_constants_are_folded_as_xla_computes_them():
    """The loop's counter is a constant only once the loop is unrolled, and the others are when they are traced."""
    constants = [
        *("lax.div(-7, 2)", "lax.rem(-7, 2)", "lax.div(-(2**31), -1) // 2**20", "jnp.mod(-7, 3)", "jnp.int8(100) * 3"),
        *("lax.shift_left(1, 40)", "lax.shift_right_logical(-8, 28)", "lax.shift_right_arithmetic(-8, 40)"),
        *("jnp.exp(40.0).astype('int16')", "jnp.float32(-2.7).astype(int)", "jnp.log(-1.0).astype(int)"),
        *("jnp.round(2.5)", "lax.round(-2.5)", "jnp.float32(3) ** -2", "~jnp.uint8(3)", "~jnp.bool_(True)"),
        *("jnp.maximum(np.nan, 1)", "jnp.bfloat16(1) / 4", "jnp.fmod(-7.5, 2)", "jnp.sign(-3.0)", "lax.clamp(1, 5, 3)"),
        *("jnp.log(16.0)", "lax.erfc(0.5)", "lax.logistic(1.0)", "jnp.arctan(1.0)", "jnp.full(3, 2.0).sum()"),
    ]
    loop = "lax.fori_loop(1, 5, lambda i, x: x + p // 2**i + (7 - 3 * i) % 4 + s / i, s)"
    assert_agree(functions_of([loop, *(f"s + {text}" for text in constants)]), 1e-6)


# Each primitive's function in float64, by its name.
IN_FLOAT64 = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{"rsqrt": lambda x: 1 / np.sqrt(x), "div": np.divide, "pow": np.power, "rem": np.fmod},
    **{"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)},
    **({"log2": np.log2} if hasattr(lax, "log2") else {}),
}
BINARY = ("div", "pow", "rem")


def test_functions_that_decide_something_are_correctly_rounded():
    """A bitcast is such a decision, and shows every bit. Subnormal results are left out, as Metal may flush them."""
    rng = np.random.default_rng(0)
    edges = [0, -0.0, 1, -1, 2, 0.5, 25, 10, 88.7, -87, 3e38, -3e38, 2e-38, np.inf, -np.inf, np.nan]
    spread = rng.standard_normal(POINTS) * 10.0 ** rng.integers(-30, 30, POINTS)
    x = np.concatenate([edges, edges, normal(160, deviation=4), spread])[:POINTS].astype(np.float32)
    y = np.concatenate([edges[::-1], [3, -2, 0.5, 9] * 4, normal(POINTS, seed=1)])[:POINTS].astype(np.float32)

    def bits(name, shift, s, b, *_):
        result = getattr(lax, name)(s, *[lax.bitcast_convert_type(b, np.float32)] * (name in BINARY))
        return (lax.bitcast_convert_type(result, np.int32) >> shift & 0xFFFF).astype(np.float32)

    with mock.patch.dict(globals(), points=lambda: (x, np.repeat(y.view(np.int32)[:, None], 4, 1))):
        halves = emitted([functools.partial(bits, name, shift) for name in IN_FLOAT64 for shift in (0, 16)])[..., :2]
    for (name, function), (low, high) in zip(IN_FLOAT64.items(), halves.reshape(-1, 2, POINTS, 2), strict=True):
        with np.errstate(all="ignore"):
            expected = function(np.float64(x), *[np.float64(y)] * (name in BINARY)).astype(np.float32)
        is_kept = ~((expected != 0) & (abs(expected) < 2**-126))
        for found in (low.astype(np.uint32) | high.astype(np.uint32) << 16).view(np.float32).T:
            np.testing.assert_allclose(found[is_kept], expected[is_kept], 6e-7 * name.startswith("erf"), err_msg=name)


def test_float64_keeps_its_range_and_precision(x64):
    wide = [
        *("jnp.log(jnp.exp(9.0 * X))", "jnp.exp(9.0 * X) / (1 + jnp.exp(9.0 * X))", "jnp.sin(1e9 + X)"),
        *("(10.0 ** (X % 16)).astype('int64') % 999", "(X + 1e15) ** 0.5 - 1e15**0.5", "jax.nn.sigmoid(X) < 1"),
        *("jnp.floor(X * (X + 0.0) / (X + 0.5))", "(X + 1e12) % 7"),
    ]
    assert_agree(functions_of(text.replace("X", "jnp.float64(p)") for text in wide), 1e-6)


def code_of(name, fn):
    modifiers, _ = tracing.trace({name: (fn, SCALARS[name == "mask_mod" :])}, beside={})
    return getattr(emit, f"{name}_code")(modifiers[name], 0).text


def test_only_what_leads_to_a_decision_is_strict():
    def smooth(s, b, h, p, j):
        return jnp.maximum(jnp.tanh(s / (1 + h)), -1) + abs(s * 2) + TABLE[0, h] * jnp.log1p(abs(p - j)) ** 0.3

    assert not re.search("strict|unfused", code_of("score_mod", smooth))
    mixed = code_of("score_mod", lambda s, b, h, p, j: jnp.where(jnp.log(p) < 3, jnp.exp(s), s))
    assert set(re.findall(r"(strict|scalar)::(log|exp)\b", mixed)) == {("strict", "log"), ("scalar", "exp")}


@pytest.mark.skipif(nvrtc.fault() is not None, reason="needs NVRTC")
def test_the_compiler_cannot_fuse_what_decides_a_mask():
    """The simulator fuses nothing, so this reads the PTX. There an instruction without a rounding mode may be fused."""

    def loose_instructions(name, fn, arguments):
        main = f"{code_of(name, fn)}KERNEL(32, 1) f(float* x, int* c) {{ *x = {name}(0, {arguments}); }}"
        api, files = nvrtc._bindings(), sources.with_includes("modifiers/strict.cuh")
        texts, names = ([text.encode() for text in part] for part in (files.values(), files))
        _, program = api.nvrtcCreateProgram(main.encode(), b"main.cu", len(files), texts, names)
        assert not api.nvrtcCompileProgram(program, 3, [flag.encode() for flag in nvrtc.flags(80)[:3]])[0]
        ptx = bytearray(api.nvrtcGetPTXSize(program)[1])
        api.nvrtcGetPTX(program, ptx)
        api.nvrtcDestroyProgram(program)
        return set(re.findall(r"\b(?:(?:add|sub|mul)\.f32|call|(?:ex2|lg2|sin|cos)\.approx)", ptx.decode()))

    def total(s, b, h, p, j):
        x, y = 0.1 * p + 0.2 * j - b, h / 3 + 1
        functions = [lax.logistic, *(getattr(lax, name) for name in IN_FLOAT64 if name not in BINARY)]
        return sum(f(x) for f in functions) + x / y + x**y

    counters = "c[0], c[1], c[2], c[3]"
    assert not loose_instructions("mask_mod", lambda *xs: total(0, *xs) < 1, counters)
    assert {"mul.f32", "ex2.approx"} <= loose_instructions("score_mod", total, f"*x, {counters}")


def test_loops_and_searches():
    expressions = [
        *("jnp.searchsorted(INTEGERS, p)", "jnp.searchsorted(jnp.sort(TABLE[0]), jnp.log(s), side='right')"),
        *("jnp.interp(s, INTEGERS / 4, jnp.sin(INTEGERS))", "jnp.polyval(TABLE[0, :4], s / 4)", "TABLE[p].argmax()"),
        *("jnp.select([p > j, p > h], [s, 2 * s], 3)", "jnp.log(TABLE[p]).argmin()", "(INTEGERS // 9 + p).argmin()"),
        *(
            "lax.scan(lambda c, x: (c * x + s, c), s, TABLE[0], reverse=True)[1][h]",
            "jnp.einsum('i,i', TABLE[p], TABLE[j])",
        ),
        *("lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * s), (0, s))[1]",),
        *("lax.fori_loop(0, 300, lambda _, x: x + 1, jnp.array([p, j]))[1]",),
    ]
    assert_agree(functions_of(expressions), 1e-5)


def test_captured_arrays():
    expressions = [
        *("TABLE[p][j]", "TABLE.T[p, 2]", "TABLE.at[p, j].get(mode='fill', fill_value=9)", "jnp.take(INTEGERS, p)"),
        *("TABLE[p] @ TABLE[j]", "TABLE[p, 1:6:2].sum()", "TABLE[:, j][::-1][b]", "jnp.array([s, p, j])[b]"),
        *("TABLE.astype('bfloat16')[p, j] * s", "(INTEGERS > 0)[p]", "INTEGERS.astype('int8')[INTEGERS[p]]"),
        *("jnp.concatenate([TABLE[p], TABLE[j]])[h]", "jnp.abs(jnp.array([p, j]) - b).max()"),
        *("lax.cond(p > j, lambda: s * TABLE[p, j], lambda: -s)", "lax.dynamic_slice(INTEGERS, (p,), (4,))[3]"),
    ]
    assert_agree(functions_of(expressions), 1e-6)


@pytest.mark.parametrize(
    ("score_mod", "named"),
    [
        (lambda s, *_: jnp.arctan(s), "atan"),
        (lambda s, b, h, p, j: s + jnp.cumsum(TABLE[p])[j], "cumsum"),
        (lambda s, b, h, p, j: s + lax.fori_loop(0, j, lambda i, x: x + i, 0), "while"),
    ],
)
def test_what_cannot_be_emitted_declines_by_name(score_mod, named):
    x = jax.ShapeDtypeStruct((1, 8, 2, 64), "bfloat16")

    def attend(x, implementation=None):
        return jaxattn.dot_product_attention(x, x, x, score_mod=score_mod, implementation=implementation)

    (choice,) = jaxattn.explain(attend, x, target="sm_90")
    assert choice.implementation == "xla"
    assert all(f"the primitive {named}" in reason and "score_mod" in reason for reason in choice.declined.values())
    with pytest.raises(ValueError, match=f"the primitive {named}"):
        jaxattn.explain(lambda x: attend(x, "cuda"), x, target="sm_90")
