"""`export_checks`."""

import jax

from jaxattn._backends.cuda import handler as cuda
from jaxattn._backends.metal import handler as metal


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """What to pass as `disabled_checks=` to `jax.export.export`, which otherwise refuses every library's custom calls.

    An exported program holds its compiled kernels. Running it needs `import jaxattn`, of the same release, and the kind
    of GPU that it was exported for.

    Example:
      >>> x = jnp.ones((16, 2, 64))
      >>> exported = jax.export.export(jax.jit(dot_product_attention), disabled_checks=export_checks())(x, x, x)
      >>> exported.call(x, x, x).shape
      (16, 2, 64)
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in (*cuda.TARGETS, *metal.TARGETS)]
