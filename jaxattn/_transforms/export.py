"""`export_checks`."""

import jax

from jaxattn._backends import platforms


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """What to pass as `disabled_checks=` to `jax.export.export`, which otherwise refuses every library's custom calls.

    An exported program holds its compiled kernels. It runs after `import jaxattn`, in the release that exported it
    and in every later one, on the kind of GPU that it was exported for.

    Example:
      >>> x = jnp.ones((16, 2, 64))
      >>> exported = jax.export.export(jax.jit(dot_product_attention), disabled_checks=export_checks())(x, x, x)
      >>> exported.call(x, x, x).shape
      (16, 2, 64)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in platforms.CUSTOM_CALLS]
