"""Problems: the static description of a call, which passes from the public functions to the back ends.

Arrays travel beside a problem in a dict, by name. All arrays of a call have the same number of leading batch axes,
followed by the axes that `Problem.axes` names. Any batch axis of any operand may have size 1 and is then broadcast.
Results have the full batch shape; a gradient has the shape and dtype of its operand.
"""

from jaxattn._problems.attention import MAX_LENGTH, MAX_OFFSET, Attention, AttentionWithWeights, Modifier, Scores
from jaxattn._problems.base import (
    IMPLEMENTATIONS,
    Arrays,
    Axes,
    Call,
    Implementation,
    Mode,
    Problem,
    Shaped,
    Shapes,
    accumulator_dtype,
    derivative,
    primal,
)

__all__ = [
    "IMPLEMENTATIONS",
    "MAX_LENGTH",
    "MAX_OFFSET",
    "Arrays",
    "Attention",
    "AttentionWithWeights",
    "Axes",
    "Call",
    "Implementation",
    "Mode",
    "Modifier",
    "Problem",
    "Scores",
    "Shaped",
    "Shapes",
    "accumulator_dtype",
    "derivative",
    "primal",
]
