"""Every kernel, in order of preference, with what it supports. The first entry that takes a call runs it.

An operand, result or option that an entry does not list makes it decline. So a new option starts with no
implementation at all, and gains each kernel when its name is added here. Where entries share a set of names, add to the
set only what all of them support, and the rest to their own `takes`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from jaxattn._backends.common import rotary
from jaxattn._backends.common.score_options import PACKED_BIASES
from jaxattn._backends.common.support import Decline, Entry, Family, Run
from jaxattn._backends.common.target import LeftToXla, Target
from jaxattn._backends.cuda.attention import flash, stored_ds, tangent
from jaxattn._backends.cuda.attention.captured import fused as captured_fused
from jaxattn._backends.cuda.attention.captured import gradient as captured
from jaxattn._backends.cuda.attention.sm80 import launches as sm80
from jaxattn._backends.cuda.attention.sm80 import plans as sm80_plans
from jaxattn._backends.cuda.attention.sm80 import tangent as sm80_tangent
from jaxattn._backends.cuda.attention.sm80.tiles import Pass
from jaxattn._backends.cuda.attention.sm80_large_head import launches as sm80_large
from jaxattn._backends.cuda.attention.sm80_large_head import tangent as sm80_large_tangent
from jaxattn._backends.cuda.attention.sm80_short import plans as sm80_short
from jaxattn._backends.cuda.attention.sm90 import backward_fused, backward_split
from jaxattn._backends.cuda.attention.sm90 import forward as sm90_forward
from jaxattn._backends.cuda.attention.sm90 import mla as sm90_mla
from jaxattn._backends.cuda.attention.sm90 import tangent as sm90_tangent
from jaxattn._backends.cuda.attention.sm90_large_head import backward as sm90_large_backward
from jaxattn._backends.cuda.attention.sm90_large_head import forward as sm90_large_forward
from jaxattn._backends.cuda.decode import few_queries
from jaxattn._backends.cuda.decode import geometry as decode
from jaxattn._backends.cuda.decode.sm80 import ragged as ragged_sm80
from jaxattn._backends.cuda.decode.sm80 import split_kv
from jaxattn._backends.cuda.decode.sm90 import mla as mla_decode
from jaxattn._backends.cuda.decode.sm90 import ragged as ragged_sm90
from jaxattn._backends.cuda.materialized import planner as materialized
from jaxattn._backends.cuda.quant_matmul import gemv
from jaxattn._backends.cuda.quant_matmul import sm80 as quant_sm80
from jaxattn._backends.cuda.quant_matmul import sm90 as quant_sm90
from jaxattn._backends.cuda.quant_matmul.gemm import plans as gemm
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._backends.cuda.sparse_mla import sm80 as sparse_sm80
from jaxattn._backends.cuda.sparse_mla import sm90 as sparse_sm90
from jaxattn._backends.metal import attention as metal_attention
from jaxattn._backends.metal import decode as metal_decode
from jaxattn._backends.metal import limits as metal_limits
from jaxattn._backends.metal import self_test
from jaxattn._backends.metal.runtime.entry_point import function_name
from jaxattn._backends.platforms import HOPPER, METAL, METAL_SCALAR, METAL_VARIANTS, PORTABLE, XLA
from jaxattn._backends.xla import attention as xla_attention
from jaxattn._backends.xla import decode as xla_decode
from jaxattn._backends.xla import expert_matmul as xla_expert_matmul
from jaxattn._backends.xla import materialized as xla_materialized
from jaxattn._backends.xla import passes as xla
from jaxattn._backends.xla import quant_matmul as xla_quant_matmul
from jaxattn._backends.xla import ragged as xla_ragged
from jaxattn._backends.xla import sparse_mla as xla_sparse_mla
from jaxattn._problems import MAX_OFFSET, Arrays, Attention, AttentionWithWeights, Call, Mode, Problem, Shapes, primal
from jaxattn._problems.decode import Decode, MlaDecode, MlaDecodePartials, RaggedDecode
from jaxattn._problems.mla import MlaAttention, SparseMla
from jaxattn._problems.quantized import ExpertMatmul, PlainExpertMatmul, QuantizedMatmul

# ---------------------------------------------------------------- features, by the names of `Call.features`

QKV = frozenset({"query", "key", "value", "out", "scale", "q_offset", "window", "precision"})
DENSE_MASKS = frozenset({"bias", "mask"})
SCORE_MOD = frozenset({"score_mod", "batch_index", "head_index"})
DROPOUT = frozenset({"dropout_rate", "dropout_seed", "dropout_broadcast"})
SOFTMAX = frozenset({"lse", "lse_lo", "soft_cap", "sinks", "is_merged", "deterministic_grad"})
LENGTHS = frozenset({"q_lengths", "kv_lengths"})
MASKS = DENSE_MASKS | {"mask_mod", "q_segments", "kv_segments", "block_mask", "block_size"}
POSITIONS = frozenset({"window_sides", "kv_offset"})
MAX_LOGIT = frozenset({"returns_max_logit", "max_logit"})

# Each back end has its own set for `dot_product_attention`, so that they can gain an option one at a time.
XLA_ATTENTION = QKV | SOFTMAX | LENGTHS | POSITIONS | MASKS | SCORE_MOD | DROPOUT | MAX_LOGIT
CUDA_ATTENTION = QKV | SOFTMAX | LENGTHS | POSITIONS | MASKS | SCORE_MOD | DROPOUT | MAX_LOGIT
METAL_ATTENTION = QKV | SOFTMAX | LENGTHS | POSITIONS | MASKS | SCORE_MOD | DROPOUT
# On CUDA, a call with few queries goes to the split-KV kernel. That would read the blocks that a mask empties, and
# saves too little for the gradient of a bias or a score_mod.
CUDA_FEW_QUERIES = QKV | SOFTMAX | LENGTHS

KV_CACHE = QKV | {"lse", "lengths", "page_table", "is_paged", "num_splits", "value_scale"}
MLA_DECODE = KV_CACHE | {"q_lengths", "query_pe", "key_pe", "latent_scale", "first_key", "split_length"}
SERVING = KV_CACHE | SCORE_MOD | {"key_scale", "soft_cap", "sinks", "is_fused"}
DECODE = MLA_DECODE | DENSE_MASKS | SERVING
RAGGED = SERVING | {"cu_q_lens", "tree_mask"}

SPARSE_MLA = QKV | rotary.FEATURES | {"lse", "indices", "key_is_value"}
MATERIALIZED = QKV | DENSE_MASKS | {"weights"}
QUANT_MATMUL = frozenset({"x", "weights", "out", "format", "precision"})
EXPERT_MATMUL = QUANT_MATMUL | {"experts", "expert_index", "all_experts"}

FORWARD, BACKWARD, TANGENT, ALL_PASSES = (Mode.FORWARD,), (Mode.BACKWARD,), (Mode.TANGENT,), tuple(Mode)
HALVES, FLOATS = ("bfloat16", "float16"), ("bfloat16", "float16", "float32")
MLA_DECODING = (MlaDecode, MlaDecodePartials)
DECODING = (Decode, *MLA_DECODING)

# ---------------------------------------------------------------- CUDA


def _flash(
    family: Family,
    kernel: EntryPoint,
    run: Run,
    passes: tuple[Mode, ...],
    max_dims: tuple[int, int],
    limits: Decline | None = None,
) -> Entry:
    """A kernel of `dot_product_attention`, with the largest head dims of its keys and values."""
    return Entry(
        family,
        kernel.name,
        run,
        problems=(Attention,),
        passes=passes,
        takes=CUDA_ATTENTION,
        dtypes=HALVES if family is HOPPER else FLOATS,
        max_dims=max_dims,
        max_tokens=MAX_OFFSET,
        limits=limits,
    )


def _few_queries(family: Family) -> Entry:
    entry = _flash(family, split_kv.KERNEL, few_queries.run, FORWARD, (576, 512), few_queries.limits)
    return dataclasses.replace(entry, takes=CUDA_FEW_QUERIES)


def _captured_gradient(family: Family) -> Entry:
    entry = _flash(family, captured.KERNEL, captured.run, BACKWARD, (576, 512), captured.limits)
    return dataclasses.replace(entry, for_captured=True)


def _short_sequences(family: Family) -> Iterator[Entry]:
    limits = functools.partial(sm80_short.limits, rival_is_hopper=family is HOPPER)
    for kernel, passes in ((sm80_short.FORWARD, FORWARD), (sm80_short.BACKWARD, BACKWARD)):
        yield _flash(family, kernel, sm80_short.run, passes, (128, 128), limits)


def _rotary_in_place(kernel: EntryPoint, planner: flash.Planner, passes: tuple[Mode, ...], max_dim: int) -> Entry:
    entry = _flash(HOPPER, kernel, sm90_mla.running(planner), passes, (max_dim, max_dim), sm90_mla.limits)
    return dataclasses.replace(entry, problems=(MlaAttention,), takes=entry.takes | rotary.FEATURES)


def _sm80_forward(launches: sm80_plans.Launches) -> Run:
    return flash.running(functools.partial(sm80_plans.plan_forward, launches))


def _sm80_backward(dq: sm80_plans.Launches, dkv: sm80_plans.Launches) -> Run:
    planner = functools.partial(sm80_plans.plan_backward, dq, dkv)
    return functools.partial(stored_ds.run, planner, PACKED_BIASES) if dq is sm80 else flash.running(planner)


def _quantized(family: Family, kernel: EntryPoint, choose: gemm.Chooser) -> Iterator[Entry]:
    """The kernels of `gguf.matmul`: the GEMV, which serves both families, then the family's own GEMM."""
    problems = (QuantizedMatmul, ExpertMatmul)
    entry = functools.partial(Entry, family, passes=FORWARD, problems=problems, takes=EXPERT_MATMUL)
    yield entry(gemv.KERNEL.name, gemv.run, limits=gemv.limits)
    yield entry(kernel.name, functools.partial(gemm.run, choose), limits=gemm.limits)


_CUDA_ATTENTION = [
    _few_queries(HOPPER),
    *_short_sequences(HOPPER),
    _flash(HOPPER, sm90_forward.KERNEL, flash.running(sm90_forward.plan), FORWARD, (256, 256)),
    _flash(HOPPER, sm90_large_forward.KERNEL, flash.running(sm90_large_forward.plan), FORWARD, (576, 512)),
    dataclasses.replace(
        _flash(HOPPER, backward_fused.KERNEL, backward_fused.run, BACKWARD, (128, 128)),
        gives_captured=captured_fused.gives_captured,
    ),
    _flash(HOPPER, backward_split.DKV, flash.running(backward_split.plan), BACKWARD, (256, 256)),
    _flash(HOPPER, sm90_large_backward.GRADIENTS, flash.running(sm90_large_backward.plan), BACKWARD, (576, 512)),
    _captured_gradient(HOPPER),
    _captured_gradient(PORTABLE),
    _flash(HOPPER, sm90_tangent.KERNEL, flash.running(sm90_tangent.plan), TANGENT, (256, 256), tangent.limits),
    _few_queries(PORTABLE),
    *_short_sequences(PORTABLE),
    _flash(PORTABLE, sm80.KERNELS[Pass.FORWARD], _sm80_forward(sm80), FORWARD, (576, 256), sm80.limits(Pass.FORWARD)),
    _flash(PORTABLE, sm80_large.FORWARD, _sm80_forward(sm80_large), FORWARD, (576, 512)),
    _flash(
        PORTABLE,
        sm80.KERNELS[Pass.BACKWARD_DKV],
        _sm80_backward(sm80, sm80),
        BACKWARD,
        (256, 256),
        sm80.limits(Pass.BACKWARD_DQ, Pass.BACKWARD_DKV),
    ),
    _flash(
        PORTABLE,
        sm80_large.BACKWARD,
        _sm80_backward(sm80, sm80_large),
        BACKWARD,
        (256, 512),
        sm80.limits(Pass.BACKWARD_DQ),
    ),
    _flash(PORTABLE, sm80_large.BACKWARD, _sm80_backward(sm80_large, sm80_large), BACKWARD, (576, 512)),
    _flash(PORTABLE, sm80_tangent.KERNEL, flash.running(sm80_tangent.plan), TANGENT, (576, 256), sm80_tangent.limits),
    _flash(
        PORTABLE, sm80_large_tangent.KERNEL, flash.running(sm80_large_tangent.plan), TANGENT, (576, 512), tangent.limits
    ),
]

_CUDA_MLA_ATTENTION = [
    _rotary_in_place(sm90_forward.KERNEL, sm90_forward.plan, FORWARD, 256),
    _rotary_in_place(backward_fused.KERNEL, backward_fused.plan, BACKWARD, 128),
    _rotary_in_place(backward_split.DKV, backward_split.plan, BACKWARD, 256),
    *map(rotary.joining, _CUDA_ATTENTION),
]

_sparse = functools.partial(Entry, problems=(SparseMla,), takes=SPARSE_MLA)
_materialized = functools.partial(
    Entry, problems=(AttentionWithWeights,), takes=MATERIALIZED, max_tokens=MAX_OFFSET, limits=materialized.limits
)
_ragged = functools.partial(Entry, problems=(RaggedDecode, Decode), passes=FORWARD, takes=RAGGED | {"q_lengths"})

_CUDA_OTHER_OPS = [
    _ragged(
        HOPPER, ragged_sm90.KERNEL.name, ragged_sm90.run, dtypes=HALVES, max_dims=(256, 256), limits=ragged_sm90.limits
    ),
    _ragged(
        PORTABLE, split_kv.KERNEL.name, ragged_sm80.run, dtypes=FLOATS, max_dims=(640, 512), limits=ragged_sm80.limits
    ),
    Entry(
        HOPPER,
        mla_decode.KERNEL.name,
        mla_decode.run,
        problems=MLA_DECODING,
        passes=FORWARD,
        takes=MLA_DECODE | {"sinks"},
        dtypes=HALVES,
        limits=mla_decode.limits,
    ),
    Entry(
        PORTABLE,
        split_kv.KERNEL.name,
        split_kv.run,
        problems=DECODING,
        passes=FORWARD,
        takes=DECODE,
        dtypes=FLOATS,
        max_dims=(640, 512),
        limits=decode.limits,
    ),
    _sparse(
        HOPPER, sparse_sm90.FORWARD.name, sparse_sm90.run, passes=FORWARD, dtypes=HALVES, limits=sparse_sm90.limits
    ),
    _sparse(
        HOPPER, sparse_sm90.BACKWARD.name, sparse_sm90.run, passes=BACKWARD, dtypes=HALVES, limits=sparse_sm90.limits
    ),
    _sparse(
        PORTABLE, sparse_sm80.FORWARD.name, sparse_sm80.run, passes=FORWARD, dtypes=FLOATS, limits=sparse_sm80.limits
    ),
    _sparse(
        PORTABLE, sparse_sm80.BACKWARD.name, sparse_sm80.run, passes=BACKWARD, dtypes=FLOATS, limits=sparse_sm80.limits
    ),
    _materialized(PORTABLE, materialized.SOFTMAX.name, materialized.run, passes=FORWARD),
    _materialized(PORTABLE, materialized.MATMUL.name, materialized.run, passes=BACKWARD),
    *_quantized(HOPPER, quant_sm90.KERNEL, quant_sm90.choose),
    *_quantized(PORTABLE, quant_sm80.KERNEL, quant_sm80.choose),
]

# ---------------------------------------------------------------- Metal


def _metal(family: Family) -> Iterator[Entry]:
    variant = METAL_VARIANTS[family.name]

    def entry(source: str, run: Callable[[Call, Arrays], Arrays], passes: tuple[Mode, ...]) -> Entry:
        return Entry(
            family,
            function_name(source),
            self_test.guarded(variant, source, run),
            problems=(Attention,),
            passes=passes,
            takes=METAL_ATTENTION,
            dtypes=FLOATS,
            max_dims=(576, 512),
            limits=metal_limits.decline,
        )

    if family is METAL:
        few = entry(metal_decode.KERNEL, metal_decode.run_few_queries, FORWARD)
        yield dataclasses.replace(few, limits=metal_decode.few_queries_limits)
    yield entry(metal_attention.FORWARD, functools.partial(metal_attention.run, variant), FORWARD)
    yield entry(metal_attention.BACKWARD_DKV, functools.partial(metal_attention.run, variant), BACKWARD)
    decoding = entry(metal_decode.KERNEL, metal_decode.run, FORWARD)
    yield dataclasses.replace(decoding, problems=DECODING, takes=DECODE - {"is_fused", "latent_scale"})


# ---------------------------------------------------------------- jax.numpy

_xla = functools.partial(Entry, XLA, None, passes=ALL_PASSES)
_XLA_ATTENTION = _xla(
    xla.running(xla_attention.forward, xla_attention.backward), problems=(Attention,), takes=XLA_ATTENTION
)
_XLA = [
    _XLA_ATTENTION,
    rotary.joining(_XLA_ATTENTION),
    _xla(xla.running(xla_decode.forward, xla_decode.backward), problems=DECODING, takes=DECODE),
    _xla(xla.running(xla_ragged.forward, xla_ragged.backward), problems=(RaggedDecode,), takes=RAGGED),
    _xla(xla.running(xla_sparse_mla.forward, xla_sparse_mla.backward), problems=(SparseMla,), takes=SPARSE_MLA),
    _xla(
        xla.running(xla_materialized.forward, xla_materialized.backward),
        problems=(AttentionWithWeights,),
        takes=MATERIALIZED,
    ),
    _xla(xla_quant_matmul.run, problems=(QuantizedMatmul,), takes=QUANT_MATMUL),
    _xla(xla_expert_matmul.run, problems=(ExpertMatmul, PlainExpertMatmul), takes=EXPERT_MATMUL),
]

KERNELS = [*_CUDA_ATTENTION, *_CUDA_MLA_ATTENTION, *_CUDA_OTHER_OPS, *_metal(METAL), *_metal(METAL_SCALAR), *_XLA]

# ---------------------------------------------------------------- the choice

_FAMILIES = {
    "cuda": (HOPPER, PORTABLE),
    "cuda_sm80": (PORTABLE,),
    "metal": (METAL,),
    "metal_scalar": (METAL_SCALAR,),
    "xla": (),
}
"""The families that each value of `implementation` may use, fastest first."""

_BACKWARD_LEFT_TO_XLA: dict[type[Problem], str] = dict.fromkeys(
    (QuantizedMatmul, ExpertMatmul), LeftToXla("the gradient is a GEMM with the transposed matrix, which XLA runs")
)


@dataclasses.dataclass(frozen=True)
class Decision:
    entry: Entry
    declined: dict[str, str]
    """Why each faster family was passed over, by name."""


def choose(call: Call, shapes: Shapes, target: Target) -> Decision:
    """Raises `ValueError` if the caller named an implementation that cannot run the call."""
    requested = call.problem.implementation
    declined: dict[str, str] = {}
    for family in _FAMILIES[requested or ("metal" if target.name == "metal" else "cuda")]:
        found = _choose_within(family, call, shapes, target)
        if isinstance(found, Entry):
            # A family that has no kernel of its own for the op is no faster choice that was missed.
            rivals = {entry.family.name for entry in KERNELS if type(call.problem) in entry.problems}
            return Decision(found, {name: reason for name, reason in declined.items() if name in rivals})
        declined[family.name] = found
    may_fall_back = call.is_higher_order or any(isinstance(reason, LeftToXla) for reason in declined.values())
    if requested not in (None, "xla") and not may_fall_back:
        reasons = "; ".join(dict.fromkeys(declined.values()))
        raise ValueError(f"{call.problem.op}: implementation={requested!r} cannot run this call: {reasons}.")
    return Decision(fallback(call, shapes), declined)


def fallback(call: Call, shapes: Shapes) -> Entry:
    """The `jax.numpy` entry for a call. It suits any target."""
    found = _choose_within(XLA, call, shapes, Target("cpu"))
    if not isinstance(found, Entry):
        raise NotImplementedError(f"{call.problem.op}: nothing in the registry runs this call: {found}.")
    return found


def _choose_within(family: Family, call: Call, shapes: Shapes, target: Target) -> Entry | str:
    """The family's first entry that takes the call, or else the reason of its last, which is the most general."""
    of_op = [entry for entry in KERNELS if entry.family is family and type(call.problem) in entry.problems]
    of_pass = [entry for entry in of_op if call.mode in entry.passes]
    if call.mode is Mode.TANGENT and not of_pass:
        return "forward mode has no kernel"
    if obstacle := family.obstacle(target):
        return obstacle
    if not of_op:
        return f"there is no {family.label} kernel for {call.problem.op}"
    reason = _BACKWARD_LEFT_TO_XLA.get(type(call.problem), f"the derivatives of {call.problem.op} have no kernel")
    if wants_captured := any(primal(name) in call.problem.captured for name in call.outputs):
        reason = LeftToXla(f"the {family.label} kernels do not give the gradients of arrays that a score_mod captures")
    for entry in (entry for entry in of_pass if entry.kernel is None or entry.for_captured == wants_captured):
        if (declined := entry.decline(call, shapes, target)) is None:
            return entry
        reason = declined
    return reason
