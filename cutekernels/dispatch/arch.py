"""What each GPU architecture has, as plain data."""

import dataclasses
import re
from typing import NamedTuple

import torch

WARP = 32  # Threads.
SWIZZLE_BYTES = 1024  # The period of the tensor cores' swizzle in shared memory: eight rows of 128 bytes.
PORTABLE_CLUSTER = 8  # Larger clusters depend on how many SMs the card's processing clusters (GPCs) have.


class Limits(NamedTuple):
    cluster: int  # Blocks in a cluster.
    shared_kib: int  # This and the rest are for one SM.
    threads: int
    blocks: int


# Those of each architecture's largest card. An architecture that is not listed gets the least of each.
_LIMITS = {
    "sm_90": Limits(16, 228, 2048, 32),
    "sm_100": Limits(16, 228, 2048, 32),
    "sm_101": Limits(16, 228, 1536, 24),
    "sm_103": Limits(16, 228, 2048, 32),
    "sm_107": Limits(16, 228, 1024, 16),
    "sm_110": Limits(8, 228, 1536, 24),
    "sm_120": Limits(8, 100, 1536, 24),
    "sm_121": Limits(8, 100, 1536, 24),
}
_LEAST = Limits(*map(min, *_LIMITS.values()))

_CARDS = {
    "v100": "7.0",
    "t4": "7.5",
    "a100|a800|a30": "8.0",
    "a10g?|a40|rtx30[5-9]0": "8.6",
    "l4|l40s?|rtx40[6-9]0": "8.9",
    "h100|h200|h800|h20|gh200": "9.0",
    "b100|g?b200": "10.0",
    "g?b300": "10.3",
    "rtx50[5-9]0|rtxpro6000": "12.0",
    "gb10": "12.1",
}


@dataclasses.dataclass(frozen=True, order=True)
class Arch:
    """A compute capability."""

    major: int
    minor: int
    # What one card was found to have, where that is less than the architecture's largest.
    measured: Limits | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Arch":
        """Read `sm_100`, `sm100a`, `100`, `10.0` or a card's name, such as `B200`."""
        plain = re.sub(r"^nvidia|[ _-]", "", str(text).strip().lower())
        plain = next((arch for names, arch in _CARDS.items() if re.fullmatch(names, plain)), plain)
        match = re.fullmatch(r"sm(\d\d?)(\d)[af]?|([3-9]|1\d)(\d)[af]?|(\d\d?)\.(\d)", plain)
        if match is None:
            raise ValueError(f"arch must look like 'sm_100', '100', '10.0' or 'B200'; got {text!r}")
        major, minor = (int(digits) for digits in match.groups() if digits)
        return cls(major, minor)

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
        """The memory's bandwidth for each SM, against Hopper's. Loads in flight must grow with it."""
        return 1.5 if self.major == 10 else 1.0

    @property
    def limits(self) -> Limits:
        return self.measured or _LIMITS.get(str(self), _LEAST)

    @property
    def max_cluster(self) -> int:
        """The most blocks in a cluster."""
        return self.limits.cluster

    def within(self, card: Limits) -> "Arch":
        """This architecture on a card with these limits."""
        return dataclasses.replace(self, measured=Limits(*map(min, self.limits, card)))

    def max_blocks(self, threads: int) -> int:
        """The most blocks of this size that an SM runs at once."""
        return min(self.limits.threads // threads, self.limits.blocks)

    def shared_bytes_each(self, blocks: int) -> int:
        """The most shared memory that each of `blocks` blocks on one SM can have."""
        return (self.limits.shared_kib // blocks - 1) * 1024  # The driver keeps 1 KiB of each block's.


def arch_of(device: torch.device) -> Arch | None:
    """The architecture of an NVIDIA GPU, and None for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return None
    return Arch(*torch.cuda.get_device_capability(device))
