"""The host's side of decode/divisor.cuh."""


def divisor(value: int) -> dict[str, int]:
    """A `Divisor`. The multiplier's excess is below `value`, too little to change the quotient of any `a < 2^31`."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": -(-(1 << shift) // value) if value else 0, "shift": shift}
