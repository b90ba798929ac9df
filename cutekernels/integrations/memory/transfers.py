"""Copies to the host that it waits for only when it reads them."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Transfer:
    values: Tensor
    arrival: torch.cuda.Event | None

    @classmethod
    def start(cls, source: Tensor, *fields: Any) -> Self:
        """`fields` are a subclass's own."""
        values = source.to("cpu", non_blocking=source.is_cuda)
        arrival = torch.cuda.current_stream(source.device).record_event() if source.is_cuda else None
        return cls(values, arrival, *fields)

    def read(self) -> Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.values
