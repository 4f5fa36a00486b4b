"""Which lines of the scores share the element that a `score_mod` reads, which decides how its gradient is summed."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn._mods import emit, tracing

IDS = np.arange(64, dtype=np.int32) // 5
LINES = {"ROW": (0, 1), "COLUMN": (1, 0), "DIAGONAL": (1, 1)}


def code_of(score_mod):
    dtypes = [np.dtype(np.float32), *[np.dtype(np.int32)] * 4]
    modifiers, captured = tracing.trace({"score_mod": (score_mod, dtypes)}, beside={})
    slots = tuple(slot for slot, x in enumerate(captured.values()) if x.dtype == np.float32)
    return emit.captured_gradient_code(modifiers["score_mod"], slots)


@pytest.mark.parametrize(
    ("index", "lines"),
    [
        (lambda h, i, j: h, {"ROW", "COLUMN", "DIAGONAL"}),
        (lambda h, i, j: i // 3 + h, {"ROW"}),
        (lambda h, i, j: jnp.asarray(IDS)[j], {"COLUMN"}),
        (lambda h, i, j: j + 63 - i, {"DIAGONAL"}),
        (lambda h, i, j: 2 * (h - i) + j * 2, {"DIAGONAL"}),
        (lambda h, i, j: -i + j, {"DIAGONAL"}),
        (lambda h, i, j: jnp.asarray(IDS)[jnp.clip(i - j, -9, 9) + 9], {"DIAGONAL"}),
        (lambda h, i, j: jnp.log(1 + abs(i - j)).astype(int) + 8 * (j > i), {"DIAGONAL"}),
        (lambda h, i, j: jnp.maximum(i, j) - jnp.where(i < j, i, j), {"DIAGONAL"}),
        (lambda h, i, j: i + j, set()),
        (lambda h, i, j: 2 * i - j, set()),
        (lambda h, i, j: h * i - j, set()),
        (lambda h, i, j: i // 8 - j // 8, set()),
        (lambda h, i, j: jnp.minimum(i, j), set()),
        (lambda h, i, j: jnp.where(i < j, i, 0) - j, set()),
        (lambda h, i, j: (i + (2**31 - 9) > j + (2**31 - 9)).astype(int), set()),
    ],
)
def test_lines_that_share_an_index(index, lines):
    table = jnp.zeros(200)
    code = code_of(lambda s, b, h, i, j: s + table[index(h, i, j)])
    assert (code.reads, code.indexes_by_score) == (1, False)
    assert set(re.findall(r"SAME_[IO]N_(\w+) = true", code.text)) == lines
    i, j = jnp.indices((20, 20))
    for line, (down, right) in LINES.items():
        assert np.all(index(3, i, j) == index(3, i + down, j + right)) == (line in lines)


def test_an_index_that_follows_from_the_score():
    table = jnp.zeros(8)
    code = code_of(lambda s, b, h, i, j: table[s.astype(int)])
    assert code.indexes_by_score and not re.findall(r"SAME_\w+ = true", code.text)


def test_an_element_counts_once_and_only_if_it_has_a_slope():
    table = jnp.zeros(8)
    assert code_of(lambda s, b, h, i, j: s * table[i] + table[i] + table[j] + (table[h] > 0)).reads == 2
