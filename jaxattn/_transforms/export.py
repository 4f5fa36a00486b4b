"""`export_checks`: lets `jax.export` accept jaxattn's custom calls."""

import jax

from jaxattn._backends import platforms


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Allows jaxattn's kernels in `jax.export`, for ahead-of-time compilation and serialisation.

    `jax.export.export` refuses every library's custom calls unless they are listed in its `disabled_checks`. An
    exported program holds its compiled kernels. It runs after `import jaxattn`, in the release that exported it and in
    every later one, on the kind of GPU that it was exported for.

    Returns:
      The list to pass as `disabled_checks=`, with one entry for each of jaxattn's custom calls.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxattn
      >>> x = jnp.ones((16, 2, 64))
      >>> attend = jax.jit(jaxattn.dot_product_attention)
      >>> exported = jax.export.export(attend, disabled_checks=jaxattn.export_checks())(x, x, x)
      >>> exported.call(x, x, x).shape
      (16, 2, 64)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in platforms.CUSTOM_CALLS]
