"""What the host must know of a batch, which it reads with one sync."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cutekernels.integrations.decoder.packing import Flags, Indices, Packing
from cutekernels.integrations.decoder.prefixes import find_firsts, marks_of

assumes_padding = ContextVar("assumes_padding", default=False)  # Of a mask that has no values.


class Batch(NamedTuple):
    real: Flags
    starts: Flags  # Of the samples.
    is_padding_read: bool
    firsts: Indices | None  # As `Packing` takes them, where rows share prefixes.
    has_state: bool = False  # Whether some layers carry one along each row.
    has_weights: bool = False  # Whether those would multiply a token by a number of the mask other than 1.

    @property
    def has_padding(self) -> bool:
        return not self.real.all()

    @property
    def has_holes(self) -> bool:
        """Whether any padding lies between two tokens of a row."""
        runs = (self.real[:, 1:] > self.real[:, :-1]).sum(1) + self.real[:, 0]
        return bool((runs > 1).any())

    @property
    def has_left_padding(self) -> bool:
        return not self.real[:, 0].all()

    @property
    def is_reduced(self) -> bool:
        """Whether its packed row would leave anything out."""
        return self.has_padding or self.firsts is not None

    def unshared(self) -> "Batch":
        return self._replace(firsts=None)

    def packing(self, device: torch.device) -> Packing | None:
        """None where each row is one whole sample."""
        return self.as_one_row(device) if self.is_reduced or self.starts[:, 1:].any() else None

    def as_one_row(self, device: torch.device) -> Packing:
        return Packing(self.real, self.starts, self.firsts, device, self.has_state)


def read_batch(
    embeddings: Tensor,
    real: Tensor | None,
    positions: Tensor | None,
    read: Tensor | None,
    marked: Sequence[Tensor],
    has_state: bool = False,
) -> Batch:
    """Each jump in `positions` begins a sample.

    The loss reads the positions in `read`. Rows share a prefix as far as they agree in all that is `marked`.
    """
    shape, device = embeddings.shape[:2], embeddings.device
    if embeddings.is_meta or (real is None and positions is None):
        is_real = np.ones(shape, bool)
        if real is not None and assumes_padding.get():
            is_real[-1, 1:][-1:] = False
        return Batch(is_real, is_real.cumsum(1) == 1, False, None, has_state)
    given = {"real": real if real is None else real != 0, "positions": positions, "read": read}
    given["ones"] = real == 1 if has_state and real is not None else None
    tables = {name: each for name, each in given.items() if each is not None}
    tables |= {str(index): marks_of(each) for index, each in enumerate(marked)}
    stacked = torch.stack([each.to(device, torch.int64).expand(shape) for each in tables.values()])
    found = dict(zip(tables, stacked.cpu().numpy(), strict=True))

    is_real = found.pop("real") != 0 if real is not None else np.ones(shape, bool)
    starts = is_real & (is_real.cumsum(1) == 1)
    if positions is not None:
        starts[:, 1:] = np.diff(found.pop("positions")) != 1
    is_padding_read = read is not None and bool(found.pop("read")[~is_real].any())
    has_weights = bool((found.pop("ones", is_real) != is_real).any())
    may_share = found and is_real.any() and starts.sum(1).max() == 1
    firsts = find_firsts(is_real, [*found.values()]) if may_share else None
    return Batch(is_real, starts, is_padding_read, firsts, has_state, has_weights)
