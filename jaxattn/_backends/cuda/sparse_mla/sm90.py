"""Plans sparse_mla/sm90/forward.cu and sparse_mla/sm90/backward.cu, which serve the absorbed form."""

import jax

from jaxattn._backends.common.score_options import ScoreOptions
from jaxattn._backends.common.target import Target
from jaxattn._backends.cuda.arch import sm90
from jaxattn._backends.cuda.attention.sm90_large_head import roles
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._backends.cuda.sparse_mla import lists
from jaxattn._plan import Plan
from jaxattn._problems import Arrays, Attention, Call, Mode, Shapes
from jaxattn._problems.mla import SparseMla

FORWARD = EntryPoint("sparse_mla/sm90/forward.cu")
BACKWARD = EntryPoint("sparse_mla/sm90/backward.cu")

_LATENT_DIMS = (128, 256, 384, 512)
_SCALE_RANGE = (1e-12, 1e12)  # The scale is folded into the exponents.


def limits(call: Call, shapes: Shapes, target: Target) -> str | None:
    problem = call.problem
    assert isinstance(problem, SparseMla)
    if reason := lists.limits(call, shapes, target):
        return reason
    if not problem.key_is_value:
        return "the Hopper kernels take only the absorbed form, in which value is None"
    latent_dim, rotary_dim = shapes["key"].shape[-1], shapes["key_pe"].shape[-1]
    if latent_dim not in _LATENT_DIMS or rotary_dim != sm90.PANEL_COLUMNS:
        return f"the Hopper kernels take head dims of 128, 256, 384 or 512 plus 64, not {latent_dim} plus {rotary_dim}"
    if not _SCALE_RANGE[0] <= (problem.scale or 0) <= _SCALE_RANGE[1]:
        return "the Hopper kernels take only a positive scale that is known while tracing"
    return None


def run(call: Call, arrays: Arrays, target: Target) -> Arrays:
    return lists.run(call, arrays, target.cuda_gpu, _plan_forward if call.mode is Mode.FORWARD else _plan_backward)


def _plan_forward(g: lists.SparseGeometry) -> Plan:
    latent_dim, joined_dim = g.head_dim, g.head_dim + g.rotary_dim
    plain = Attention(
        implementation=None, precision=g.problem.precision, scale=g.problem.scale, q_offset=0, window=(None, None)
    )
    options = ScoreOptions(plain, {}, 0, 0, 0)
    constants = {**options.constants(), **roles.Roles.of(joined_dim, latent_dim, g.gpu).constants()}
    out = jax.ShapeDtypeStruct((g.lists, g.heads_per_kv, 1, latent_dim), g.dtype)
    params = {
        "out": sm90.panel_map("out", out, sm90.WARP_ROWS),
        "scores": options.params(),
        "tiles": g.tiles(roles.BLOCK),
    }
    launch = FORWARD.launch(
        {**constants, **g.constants(roles.BLOCK), "HEAD_DIM": joined_dim},
        g.params(roles.BLOCK) | params,
        blocks=g.tiles(roles.BLOCK),
        blocks_per_sm=1,
        threads=roles.THREADS,
        shared_bytes=g.gpu.shared_bytes,
    )
    return g.plan(launch)


def _plan_backward(g: lists.SparseGeometry) -> Plan:
    launch = BACKWARD.launch(
        {**g.constants(roles.BLOCK), **sm90.Config().constants(), "HAS_LENGTHS": False},
        g.params(roles.BLOCK) | {"scale": g.problem.scale},
        blocks=g.tiles(roles.BLOCK),
        threads=roles.THREADS,
        shared_bytes=g.gpu.shared_bytes,
    )
    return g.plan(launch)
