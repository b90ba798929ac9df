"""Turns an element kernel's body into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable
from typing import Any

from cutekernels.core.operands import Operands
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import dtype_name
from cutekernels.dispatch.signature import Signature
from cutekernels.engines.cute.element.plan import ElementPlan, Tile
from cutekernels.engines.cute.kernel import name_of
from cutekernels.engines.cute.plan import Key, split_options
from cutekernels.engines.cute.single_tile import SingleTileKernel


@dataclasses.dataclass(frozen=True)
class ElementKernel(SingleTileKernel):
    """Its body takes an element of the first operand, the options, and the operands.

    All its operands must be contiguous.
    """

    tile_type = Tile

    def plan(self, signature: Signature, arch: Arch) -> ElementPlan:
        first = signature.first
        return ElementPlan(
            kernel=self.path,
            name=signature.kernel_name,
            tile=Tile(),
            **split_options(signature.options),
            key=Key(signature.op, self.name, int(first.shape[-1]), dtype_name(first.dtype)),
            operands=tuple((name, spec.dtype) for name, spec in signature.tensors.items()),
        )

    def count(self, signature: Signature) -> int:
        return signature.first.numel()


def element_kernel(operands: type[Operands[Any]]) -> Callable[[Callable[..., None]], ElementKernel]:
    return lambda body: ElementKernel(name_of(body), body, operands)
