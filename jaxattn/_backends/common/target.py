"""What a program is lowered for, and how a back end declines it."""

import dataclasses


class LeftToXla(str):
    """A reason for declining that is by design, so that even a call that names the kernels goes to `jax.numpy`."""


class Unusable(RuntimeError):
    """A kernel that takes the call cannot be used: it did not compile, or the GPU failed a self-test."""


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU, as far as planning needs to know it."""

    arch: int
    """The compute capability without its dot: 90 for an H100."""
    sm_count: int
    """The number of SMs, which steers how work is divided. Persistent grids are sized by the device that runs them."""
    stands_for: tuple[int, ...] = ()
    """If a process has unlike GPUs, their architectures, newest first. A plan for this GPU suits them all."""

    @property
    def compiled_archs(self) -> tuple[int, ...]:
        """The architectures that each kernel is compiled for."""
        return self.stands_for or (self.arch,)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one CTA can have."""
        return 1024 * {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.arch, 99)


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    """The name as `explain` takes it: "sm_90", "cpu" and so on."""
    gpu: Gpu | None = None
    fault: str | None = None
    """What is missing or broken, if kernels that suit this target cannot be used in this process."""

    @property
    def is_plugin(self) -> bool:
        """Whether this is the device of some other plugin than NVIDIA's or the TPU's, such as jax-mps."""
        return self.gpu is None and self.name not in ("cpu", "metal", "cuda", "tpu", ANY_DEVICE.name)

    @property
    def cuda_gpu(self) -> Gpu:
        """The GPU, for a CUDA planner. The registry offers those only targets that have one."""
        assert self.gpu is not None
        return self.gpu


ANY_DEVICE = Target("any device")
"""The target of `jax.numpy` code that is traced before its platform is known."""
