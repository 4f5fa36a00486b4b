"""What a program is lowered for."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Gpu:
    """An NVIDIA GPU, as far as planning needs to know it."""

    arch: int
    """The compute capability without its dot: 90 for an H100."""
    sm_count: int
    """Steers how work is divided. Persistent grids take their size from the device that runs them."""

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block can have."""
        return 1024 * {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}.get(self.arch, 99)


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    """As `explain` takes it: "sm_90", "cpu" and so on."""
    gpu: Gpu | None = None
    fault: str | None = None
    """What is missing or broken, if kernels that suit this target cannot be used in this process."""
