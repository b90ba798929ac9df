"""Turns a kernel body into an implementation for the dispatcher."""

import dataclasses
from collections.abc import Callable

import torch

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason
from cutekernels.dispatch.signature import Launcher, Refusal, Signature
from cutekernels.ops._cute.plan import Operand, RowPlan
from cutekernels.ops._layout import Layout, adapt, lay_out, width_of, zero_outputs
from cutekernels.ops._operands import Operands, Role
from cutekernels.ops._plan import Tile, Tiling, ceil_div, max_width

MAX_LEVELS = 3
MAX_STAGES = 4
BYTES_IN_FLIGHT = 48 * 1024  # On each SM: enough to cover the latency of memory.


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """A kernel that loads each row once, reduces it and writes it."""

    body: Callable[..., None]  # Takes the Rows, the options and then the operands but for the mask.
    operands: Operands
    tiling: Tiling

    def plan(self, signature: Signature, arch: Arch) -> RowPlan | Refusal:
        width, limit = width_of(signature), max_width(arch)
        if width > limit:
            detail = f"row of {width} elements exceeds the {limit} that a cluster holds on {arch}"
            return Refusal(Reason.SHAPE, detail)
        roles = self.operands.roles
        operands = tuple(Operand(name, roles[name], spec.dtype) for name, spec in signature.tensors.items())
        widest = max((op.dtype for op in operands if op.role is Role.READ), key=lambda dtype: dtype.itemsize)
        tile = next(
            tile for tile in self.tiling(width, widest.itemsize, arch) if self._fits(tile, widest, arch)
        )
        layout = self._layout(signature, tile.vector)
        options = signature.options._asdict()
        plan = RowPlan(
            kernel=f"{self.body.__module__}:{self.body.__name__}",
            width=width,
            tile=tile,
            aligned=layout.aligned,
            levels=len(layout.sizes),
            operands=operands,
            scalars=tuple(name for name, value in options.items() if isinstance(value, float)),
            constants={name: value for name, value in options.items() if not isinstance(value, float)},
            copies=layout.copies,
        )
        return dataclasses.replace(plan, tile=dataclasses.replace(tile, stages=_stages(plan, arch)))

    def build(self, plan: RowPlan, signature: Signature) -> Launcher:
        from cutekernels.ops._cute.launch import launcher

        layout = self._layout(signature, plan.tile.vector)
        if not layout.rows * layout.width:
            return zero_outputs(self.operands)
        return adapt(launcher(plan, layout, signature), layout, self.operands)

    def _fits(self, tile: Tile, dtype: torch.dtype, arch: Arch) -> bool:
        """Judged for misaligned rows of every operand, so that the choice of tile depends on neither."""
        operands = tuple(Operand(name, role, dtype) for name, role in self.operands.roles.items())
        worst = RowPlan("", tile.columns, dataclasses.replace(tile, stages=1), False, 1, operands, (), {})
        return worst.shared_bytes <= arch.shared_bytes_each(max(tile.resident, 1))

    def _layout(self, signature: Signature, vector: int) -> Layout:
        return lay_out(signature, self.operands, vector=vector, levels=MAX_LEVELS, realigns=True)


def row_kernel(operands: Operands, tiling: Tiling) -> Callable[[Callable[..., None]], RowKernel]:
    return lambda body: RowKernel(body, operands, tiling)


def _stages(plan: RowPlan, arch: Arch) -> int:
    resident = plan.tile.resident
    if not resident:
        return 0 if plan.aligned else 1  # Rows are realigned on their way out of shared memory.
    room = arch.shared_bytes_each(resident) - plan.staging_offset
    return min(ceil_div(BYTES_IN_FLIGHT, resident * plan.stage_bytes), room // plan.stage_bytes, MAX_STAGES)
