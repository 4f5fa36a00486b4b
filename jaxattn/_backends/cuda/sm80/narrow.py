"""Plans the three ordinary portable kernels, which keep whole rows in shared memory."""

from collections.abc import Mapping
from typing import Any

from jaxattn._backends.cuda.entry_point import EntryPoint
from jaxattn._backends.cuda.sm80.tiles import Pass, shared_bytes
from jaxattn._backends.cuda.sm80.work import Work
from jaxattn._plan import Launch, Pointer


def forward(work: Work, lse: Mapping[str, Any]) -> list[Launch]:
    return [_launch(Pass.FORWARD, work, ("out",), {"lse": lse})]


def backward_q(work: Work, terms: Mapping[str, Any]) -> list[Launch]:
    return [_launch(Pass.BACKWARD_Q, work, ("d_out", "d_query"), {"terms": terms})]


def backward_kv(work: Work, terms: Mapping[str, Any]) -> list[Launch]:
    parts = {name: work.parts.pointer(name) for name in ("d_key_parts", "d_value_parts")}
    return [_launch(Pass.BACKWARD_KV, work, ("d_out", "d_key", "d_value"), {"terms": terms["saved"], **parts})]


def _launch(kernel: Pass, work: Work, buffers: tuple[str, ...], params: Mapping[str, Any]) -> Launch:
    pointers = {name: Pointer(name) for name in ("query", "key", "value", *buffers)}
    entry = EntryPoint(f"sm80/{kernel.value}.cu", kernel.value)
    return work.launch(entry, {**pointers, **params}, shared_bytes(kernel, work.tiles, work.geometry))
