"""What each GPU architecture has, as plain data."""

import re
from typing import NamedTuple

import torch


class Arch(NamedTuple):
    """A compute capability."""

    major: int
    minor: int

    @classmethod
    def parse(cls, text: str) -> "Arch":
        """Read `sm_100`, `sm100a` or `10.0`."""
        match = re.fullmatch(r"sm_?(\d{1,2})(\d)[af]?|(\d{1,2})\.(\d)", str(text).strip().lower())
        if match is None:
            raise ValueError(f"arch must look like 'sm_100', 'sm100a' or '10.0'; got {text!r}")
        return cls(*(int(digits) for digits in match.groups() if digits))

    def __str__(self) -> str:
        return f"sm_{self.major}{self.minor}"

    @property
    def target(self) -> str:
        """The compiler's name for this chip with all of its own instructions."""
        return f"{self}a"

    @property
    def access_bytes(self) -> int:
        """The widest global load or store of one thread."""
        return 32 if self.major >= 10 else 16

    @property
    def packed_math(self) -> bool:
        """Whether one instruction does two fp32 operations."""
        return self.major == 10

    @property
    def appetite(self) -> float:
        """An SM's share of the memory's bandwidth, against Hopper's. Loads in flight must grow with it."""
        return 1.5 if self.major == 10 else 1.0

    @property
    def max_cluster(self) -> int:
        """The most blocks in a cluster."""
        return 16 if self.major in (9, 10) else 8

    def shared_bytes_each(self, blocks: int) -> int:
        """The most shared memory that each of `blocks` blocks on one SM can have."""
        kib = 228 if self.major in (9, 10, 11) else 100
        return (kib // blocks - 1) * 1024  # The driver keeps 1 KiB of each block's.


def arch_of(device: torch.device) -> Arch | None:
    """The architecture of an NVIDIA GPU, and None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return Arch(*torch.cuda.get_device_capability(device))
