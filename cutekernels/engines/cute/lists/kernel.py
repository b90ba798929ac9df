"""Turns a list kernel's body into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cutekernels.core.lists import ListOperands
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import dtype_name
from cutekernels.dispatch.signature import Signature
from cutekernels.engines.cute.kernel import name_of
from cutekernels.engines.cute.lists.plan import ListPlan, Tile
from cutekernels.engines.cute.plan import Key, split_options
from cutekernels.engines.cute.single_tile import SingleTileKernel


@dataclasses.dataclass(frozen=True)
class ListKernel(SingleTileKernel):
    """Its body takes one element of the lists, and the options. Their `lists` names the table's columns."""

    tile_type = Tile

    def plan(self, signature: Signature, arch: Arch) -> ListPlan:
        return ListPlan(
            kernel=self.path,
            name=signature.kernel_name,
            tile=Tile(),
            **split_options(signature.options),
            key=Key(signature.op, self.name, 1, dtype_name(signature.first.dtype)),
            dtype=signature.first.dtype,
            operands=tuple(signature.tensors),
        )

    def count(self, signature: Signature) -> int:
        return signature.operands.places.shape[0]


def list_kernel(operands: type[ListOperands[Any]]) -> Callable[[Callable[..., None]], ListKernel]:
    return lambda body: ListKernel(name_of(body), body, operands)
