"""The launches of the forward, dQ and dK/dV kernels of attention/sm80/, whose tiles span the whole head dim."""

from collections.abc import Mapping
from typing import Any

from jaxattn._backends.common.geometry import FlashGeometry
from jaxattn._backends.common.support import Decline
from jaxattn._backends.common.target import Gpu, Target
from jaxattn._backends.cuda.attention import flash, stored_ds
from jaxattn._backends.cuda.attention.sm80.tiles import Pass, Tiles, choose, shared_bytes
from jaxattn._backends.cuda.attention.sm80.work import Work
from jaxattn._backends.cuda.runtime.entry_point import EntryPoint
from jaxattn._plan import Launch, Pointer
from jaxattn._problems import Call, Shapes

KERNELS = {kernel: EntryPoint(f"attention/sm80/{kernel.value}.cu") for kernel in Pass}


def tiles(kernel: Pass, g: FlashGeometry, gpu: Gpu) -> Tiles:
    chosen = choose(kernel, g, gpu)
    assert chosen is not None, "`limits` declines such calls"
    return chosen


def limits(*kernels: Pass) -> Decline:
    """Returns the registry's `limits` for a pass that launches these kernels."""

    def decline(call: Call, shapes: Shapes, target: Target) -> str | None:
        g = flash.geometry_of(call, shapes)
        fits = all(choose(kernel, g, target.cuda_gpu) for kernel in kernels)
        return None if fits else "no tile size fits the registers and shared memory at these shapes"

    return decline


def forward(work: Work, lse: Mapping[str, Any]) -> list[Launch]:
    return [_launch(Pass.FORWARD, work, ("out",), {"lse": lse})]


def backward_dq(work: Work, stats: Mapping[str, Any]) -> list[Launch]:
    params = {"stats": stats, "d_scores": Pointer(stored_ds.NAME) if work.stores_ds else None}
    return [_launch(Pass.BACKWARD_DQ, work, ("d_out", "d_query"), params, STORES_DS=work.stores_ds)]


def backward_dkv(work: Work, stats: Mapping[str, Any]) -> list[Launch]:
    partials = {name: work.gqa_split.pointer(name) for name in ("d_key_partials", "d_value_partials")}
    return [_launch(Pass.BACKWARD_DKV, work, ("d_out", "d_key", "d_value"), {"stats": stats["saved"], **partials})]


def _launch(kernel: Pass, work: Work, buffers: tuple[str, ...], params: Mapping[str, Any], **constants: bool) -> Launch:
    pointers = {name: Pointer(name) for name in ("query", "key", "value", *buffers)}
    size = shared_bytes(kernel, work.tiles, work.geometry)
    return work.launch(KERNELS[kernel], {**pointers, **params}, size, constants)
