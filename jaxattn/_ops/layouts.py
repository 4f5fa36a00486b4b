"""Hints for error messages, for arrays that seem to have their axes in another library's order, or to lack some."""

from jaxattn._ops.arguments import BadValue, Shape, broadcasts

HEADS_FIRST = " The length comes before the heads: pass an array in [B, H, T, D] as x.swapaxes(-3, -2)."


def check_head_groups(query: Shape, key: Shape, key_layout: str) -> None:
    """Checks that each KV head serves equally many query heads. Arrays in `[B, H, T, D]` mostly fail here first."""
    heads, kv_heads = query[-2], key[-2]
    if heads % kv_heads if kv_heads else heads:
        raise BadValue(
            f"{heads} query heads cannot share {kv_heads} key/value heads; H must be a multiple of G. The query is "
            f"read as [..., T, H, D] = {query}, and the keys as {key_layout} = {key}.{HEADS_FIRST}"
        )


def heads_first_hint(query: Shape) -> str:
    """Returns the hint for an argument that would fit if the query's length and heads were swapped."""
    return f" The query is read as [..., T, H, D] = {query}.{HEADS_FIRST}"


def scores_hint(name: str, given: Shape, query: Shape, kv_len: int, kv_heads: int) -> str:
    """Returns a hint on how to make a mask or bias of shape `given` broadcast to the scores, or an empty string."""
    batch, (q_len, heads, _) = query[:-3], query[-3:]
    if len(given) == len(batch) + 1 and broadcasts(given, (*batch, kv_len)):
        return f" If it is [B, S], add axes for the heads and the queries: {name}[..., None, None, :]."
    if len(given) == len(batch) + 2 and broadcasts(given, (*batch, q_len, kv_len)):
        return f" If it is [B, T, S], add an axis for the heads: {name}[..., None, :, :]."
    return heads_first_hint(query) if broadcasts(given, (*batch, q_len, heads, kv_heads)) else ""
