"""A GPU's memory, as PyTorch's allocator and the driver count it. No reading here waits for the GPU."""

from typing import NamedTuple

import torch

from cutekernels._compat import has_ranks
from cutekernels.integrations.memory.policy import GIB

# What a process may hold outside PyTorch's allocator: its context, its kernels, and NCCL's buffers.
_OWN_BYTES, _OWN_BYTES_WITH_RANKS = 2 * GIB, 5 * GIB


class Usage(NamedTuple):
    allocated: int
    stranded: int  # Free, but in segments that are partly in use.
    peak: int
    turnover: int  # All that was ever allocated.


class Capacity(NamedTuple):
    usable: int  # By the allocator, with what it holds already.
    is_shared: bool


class Card:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def usage(self) -> Usage:
        stats = torch.cuda.memory_stats_as_nested_dict(self._device)
        given, split = stats["allocated_bytes"]["all"], stats["inactive_split_bytes"]["all"]
        return Usage(given["current"], split["current"], given["peak"], given["allocated"])

    def capacity(self) -> Capacity:
        free, total = torch.cuda.mem_get_info(self._device)
        ours = free + torch.cuda.memory_stats_as_nested_dict(self._device)["reserved_bytes"]["all"]["current"]
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._device))
        return Capacity(
            min(ours, allowed), total - ours > (_OWN_BYTES_WITH_RANKS if has_ranks() else _OWN_BYTES)
        )

    def give_back(self) -> None:
        """What the allocator holds and does not use."""
        torch.cuda.empty_cache()

    @property
    def is_gauged(self) -> bool:
        """Another allocator lacks these counts."""
        return torch.cuda.get_allocator_backend() == "native"


def card_of(device: torch.device) -> Card | None:
    return Card(device) if device.type == "cuda" else None
