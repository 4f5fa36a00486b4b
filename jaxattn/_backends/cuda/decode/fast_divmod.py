"""The host side of common/fast_divmod.cuh."""


def fast_divmod(value: int) -> dict[str, int]:
    """Returns the fields of a `FastDivmod`.

    The multiplier is rounded up. Its product with `value` exceeds 2^shift by less than `value`, which is too little to
    change the quotient of any `a < 2^31`.
    """
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << shift) // value) if value else 0, "shift": shift}
