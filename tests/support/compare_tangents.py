"""The comparison of `jax.jvp` with the oracle. A tangent may have the error that `compare` allows a gradient."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn
from tests.support import compare, learning


def tangents_for(arguments, names=None):
    """Random tangents for the named arguments, or for all float arrays."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    floats = [name for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]
    return {
        name: compare.normal(arrays[name].shape, arrays[name].dtype, 200 + i, 0.1 if name == "scale" else 1)
        for i, name in enumerate(names or floats)
    }


def jvp(implementation, arguments):
    """A jitted function of arguments like these and of tangents, which gives the tangents of `out` and `lse`.

    With `query_pe` among the arguments it calls `mla_attention`. Arrays named after `learning.TERMS` make up a
    `score_mod`. Arrays are traced, and all else is fixed.
    """
    op = jaxattn.mla_attention if "query_pe" in arguments else jaxattn.dot_product_attention
    traced = [name for name, x in arguments.items() if compare.is_array(x)]

    @jax.jit
    def run(arrays, tangents):
        def call(moving):
            given, tables = _without_tables(arguments | arrays | moving)
            given |= {"score_mod": learning.score_mod(tables)} if tables else {}
            return op(**given, implementation=implementation, return_residual=True)

        _, moved = jax.jvp(call, ({name: arrays[name] for name in tangents},), (tangents,))
        return dict(zip(("out", "lse"), moved, strict=True))

    return lambda given, tangents: run({name: given[name] for name in traced}, tangents)


def _without_tables(arrays):
    tables = {name: x for name, x in arrays.items() if name in learning.TERMS}
    return {name: x for name, x in arrays.items() if name not in tables}, tables


def _joined(arrays, like):
    """Joins MLA's rotary columns to the others. An array that is missing counts as zeros like that in `like`."""
    joined = dict(arrays)
    for side in ("query", "key") if "query_pe" in like else ():
        x, rotary = (joined.pop(name, np.zeros_like(like[name])) for name in (side, f"{side}_pe"))
        joined[side] = np.concatenate([x, np.broadcast_to(rotary, (*x.shape[:-1], rotary.shape[-1]))], -1)
    return joined


class Expected(compare.Expected):
    """The oracle's tangents for a call, given its arguments and theirs."""

    def __init__(self, implementation, arguments, tangents):
        given, tables = _without_tables(_joined(arguments, arguments))
        self._given, moves = _without_tables(_joined(tangents, arguments))
        modify, seen = learning.score_mod(tables, np), []

        def slope(s, *counters):
            seen.append((s, *counters))
            return modify(1, *counters) - modify(0, *counters)

        given |= {"score_mod": modify, "score_mod_slope": slope} if tables else {}
        super().__init__(**given, implementation=implementation)
        if moves:  # The modifier is affine in its tables, and their share of dS enters as a bias's does.
            self._given["bias"] = self._given.get("bias", 0) + (learning.score_mod(moves, np)(*seen[0]) - seen[0][0])
        self.tangents = self.exact.tangents(**self._given)

    def check(self, out, lse):
        assert (out.dtype, lse.dtype) == (self.dtype, np.float32)
        size = self.tangents["size"]
        # A tangent of lse is summed in float32, from probabilities that each carry a few roundings.
        for name, actual, plain, rounding in (
            ("out", out, self._plain, self._rounding(self.tangents["out"], self.dtype)),
            ("lse", lse, self._plain_for_lse, 8 * np.finfo(np.float32).eps * size),
        ):
            exact = self.tangents[name]
            allowed = 3 * compare.largest(plain.tangents(**self._given)[name] - exact) + rounding
            bound = (size * self._largest_value, self._eps / 2) if name == "out" else (size, 0)
            self._judge(actual, exact, allowed, f"tangent of {name}", *bound)


def check(implementation, arguments, names=None, *, for_oracle=None, spoil=lambda arrays: {}):
    """Checks one call, with tangents for the named arguments or for all float arrays.

    `spoil` returns replacements for some of the arguments, and of the tangents, which the oracle does not see.
    """
    tangents = tangents_for(arguments, names)
    found = jvp(implementation, arguments)(arguments | spoil(arguments), tangents | spoil(tangents))
    Expected(implementation, arguments | (for_oracle or {}), tangents).check(**found)
    return found
