"""A small continuous-batching engine with one compiled step, over a paged KV cache.

A step is a fixed number of rows: chunks of prompts, the newest token of each sequence that is decoding, and padding. A
request joins when a slot and its pages are free, and gives them back when it ends. The host plans each step while the
device runs the one before, so it learns of a stop token one step late.
"""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from llama.model import Model

PAGE_SIZE = 16
_LAST_SAMPLED = -1
"""This stands in a step's tokens for the one that the sequence sampled last, which only the device may know yet."""

Cache = tuple[jax.Array, jax.Array]
"""One layer's pools of keys and of values."""


class Batch(NamedTuple):
    """One step's rows, and the sequence in each slot."""

    tokens: Any  # [rows]
    positions: Any  # [rows]
    slots: Any  # [rows]
    lengths: Any  # [slots]
    page_table: Any  # [slots, pages of the longest sequence]
    cu_q_lens: Any  # [slots + 1]


Attention = Callable[[jax.Array, jax.Array, jax.Array, Batch], jax.Array]
"""Takes the queries `[rows, H, D]` and a layer's pools."""


def paged_attention(implementation: jaxattn.Implementation | None) -> Attention:
    return lambda query, keys, values, batch: jaxattn.ragged_paged_attention(
        query, keys, values, batch.lengths, batch.page_table, batch.cu_q_lens, implementation=implementation
    )


def plain_attention(query: jax.Array, keys: jax.Array, values: jax.Array, batch: Batch) -> jax.Array:
    """JAX's own attention, for comparison. It knows no pages, so each row gathers those of its sequence."""
    keys, values = (x[batch.page_table[batch.slots]].reshape(len(query), -1, *x.shape[2:]) for x in (keys, values))
    return jax.nn.dot_product_attention(query[:, None], keys, values, key_value_seq_lengths=batch.positions + 1)[:, 0]


def step(
    attention: Attention, model: Model, batch: Batch, sampled: jax.Array, caches: list[Cache]
) -> tuple[jax.Array, list[Cache]]:
    """Returns the token that each slot sampled last, and the KV caches."""

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        keys, values = (
            jaxattn.ragged_update_cache(pool, new[:, 0], batch.lengths, batch.page_table, batch.cu_q_lens)
            for pool, new in zip(cache, (key, value), strict=True)
        )
        return attention(query[:, 0], keys, values, batch), (keys, values)

    tokens = jnp.where(batch.tokens == _LAST_SAMPLED, sampled[batch.slots], batch.tokens)
    states, caches = model.states(tokens[:, None], batch.positions, caches, attend)
    starts, ends = batch.cu_q_lens[:-1], batch.cu_q_lens[1:]
    return jnp.where(ends > starts, model.logits(states[ends - 1, 0]).argmax(-1).astype(sampled.dtype), sampled), caches


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    count: int
    """The most tokens to make."""
    new: list[int] = dataclasses.field(default_factory=list)
    has_stopped: bool = False
    length: int = 0
    """The tokens that the steps planned so far have put in the KV cache."""
    pages: list[int] = dataclasses.field(default_factory=list)

    @property
    def final_length(self) -> int:
        return len(self.prompt) + self.count - 1  # The last token is sampled, but never read.

    @property
    def pages_needed(self) -> int:
        return -(-self.final_length // PAGE_SIZE)


class Plan(NamedTuple):
    batch: Batch
    sampling: dict[int, Request]
    """The requests that get a new token from the step, by slot."""
    prompt_tokens: int


class Scheduler:
    """Decides what each step holds. Prompts come first, oldest first, and decoding fills the rows that are left."""

    def __init__(self, requests: list[Request], slots: int, rows: int) -> None:
        needs = sorted((request.pages_needed for request in requests), reverse=True)
        self.slots, self.rows = min(slots, len(requests)), rows
        self.pages, self.max_pages = sum(needs[: self.slots]), needs[0]  # So any requests fit side by side.
        self._waiting, self._free_pages = collections.deque(requests), collections.deque(range(self.pages))
        self._running: dict[int, Request] = {}

    def empty_batch(self) -> Batch:
        sizes = (self.rows, self.rows, self.rows, self.slots, (self.slots, self.max_pages), self.slots + 1)
        return Batch(*(np.zeros(size, np.int32) for size in sizes))

    def plans(self) -> Iterator[Plan]:
        while self._replace_finished():
            yield self._plan(self._share_rows())

    def _replace_finished(self) -> bool:
        """Lets requests leave and join. Returns whether any is running."""
        for slot in range(self.slots):
            old = self._running.get(slot)
            if old and (old.has_stopped or old.length == old.final_length):
                self._free_pages += self._running.pop(slot).pages
            if slot not in self._running and self._waiting:
                self._running[slot] = request = self._waiting.popleft()
                request.pages = [self._free_pages.popleft() for _ in range(request.pages_needed)]
        return bool(self._running)

    def _share_rows(self) -> dict[int, int]:
        """Returns the number of rows for each slot."""
        shares, left = {}, self.rows
        for slot, request in sorted(self._running.items(), key=lambda item: item[1].length >= len(item[1].prompt)):
            shares[slot] = min(max(len(request.prompt) - request.length, 1), left)
            left -= shares[slot]
        return shares

    def _plan(self, shares: dict[int, int]) -> Plan:
        batch, sampling, prompt_tokens = self.empty_batch(), {}, 0
        batch.cu_q_lens[1:] = np.cumsum([shares.get(slot, 0) for slot in range(self.slots)])
        for slot, request in self._running.items():
            rows, chunk = slice(*batch.cu_q_lens[slot : slot + 2]), request.prompt[request.length :][: shares[slot]]
            batch.tokens[rows], batch.slots[rows] = chunk or _LAST_SAMPLED, slot
            batch.positions[rows] = range(request.length, request.length + shares[slot])
            request.length += shares[slot]
            batch.lengths[slot], batch.page_table[slot, : len(request.pages)] = request.length, request.pages
            prompt_tokens += len(chunk)
            if shares[slot] and request.length >= len(request.prompt):
                sampling[slot] = request
        return Plan(batch, sampling, prompt_tokens)


class StepRecord(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    seconds: float


class Engine:
    """Compiles the step for a scheduler's sizes, and runs any scheduler of those sizes."""

    def __init__(self, model: Model, attention: Attention, scheduler: Scheduler) -> None:
        self._model = model
        pool = (scheduler.pages, PAGE_SIZE, model.config.kv_heads, model.config.head_dim)
        self._caches = [(jnp.zeros(pool, model.dtype), jnp.zeros(pool, model.dtype)) for _ in model.layers]
        self._sampled = jnp.zeros(scheduler.slots, jnp.int32)
        function = functools.partial(step, attention)
        arguments = model, scheduler.empty_batch(), self._sampled, self._caches
        self.choices = jaxattn.explain(function, *arguments)
        self._step = jax.jit(function, donate_argnums=3).lower(*arguments).compile()

    def run(self, scheduler: Scheduler) -> list[StepRecord]:
        """Fills in the new tokens of the scheduler's requests."""
        records: list[StepRecord] = []
        in_flight: collections.deque[tuple[Plan, jax.Array]] = collections.deque()
        began = time.perf_counter()

        def collect() -> None:
            nonlocal began
            plan, sampled = in_flight.popleft()
            made, ended = self._hand_out(plan, sampled.tolist()), time.perf_counter()
            records.append(StepRecord(plan.prompt_tokens, made, ended - began))
            began = ended

        for plan in scheduler.plans():
            self._sampled, self._caches = self._step(self._model, plan.batch, self._sampled, self._caches)
            in_flight.append((plan, self._sampled))
            if len(in_flight) > 1:
                collect()
        collect()
        return records

    def _hand_out(self, plan: Plan, sampled: list[int]) -> int:
        """Gives each request its token, and returns how many got one."""
        live = {slot: request for slot, request in plan.sampling.items() if not request.has_stopped}
        for slot, request in live.items():
            request.has_stopped = sampled[slot] in self._model.config.stop_tokens
            request.new += [] if request.has_stopped else [sampled[slot]]
        return len(live)
