"""Turns a kernel body into an implementation for the dispatcher."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Launcher, Refusal, Signature
from cutekernels.ops._cute import tuning
from cutekernels.ops._cute.legality import MAX_STAGES, fault
from cutekernels.ops._cute.plan import GRANULE_BYTES, LINE_BYTES, Footprint, Operand, RowPlan
from cutekernels.ops._layout import Layout, adapt, lay_out, numbers_per_row, width_of, zero_outputs
from cutekernels.ops._operands import PER_ROW, Operands, Role
from cutekernels.ops._plan import Tile, ceil_div, next_power_of_two, pooled
from cutekernels.ops._tilings import Tiling

MAX_LEVELS = 3
# These two are for Hopper, and grow with an architecture's appetite.
STAGED_BYTES = 48 * 2**10  # What a persistent grid prefetches on each SM.
LOOKAHEAD_BYTES = 6 * 2**20  # How far ahead of themselves short-lived blocks fill L2.

KERNELS: dict[str, "RowKernel"] = {}  # Those of the families that have been imported.


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """A kernel that loads rows, reduces them and writes them."""

    name: str  # Its family and its own name. Tuning files hold it, so it stays.
    body: Callable[..., None]  # Takes the Rows, the options and then the operands but for the mask.
    operands: Operands
    tiling: Tiling
    sums: int
    backwards: bool  # Start with the last rows, which the kernel before it may have left in L2.

    def __post_init__(self) -> None:
        KERNELS[self.name] = self

    def plan(self, signature: Signature, arch: Arch) -> RowPlan | Refusal:
        from cutekernels.ops._cute.occupancy import on_card

        width, roles, arch = width_of(signature), self.operands.roles, on_card(arch, signature.device)
        if self.tiling.max_width and width > (limit := self.tiling.max_width(arch)):
            detail = (
                f"row of {width} elements exceeds the {limit} that a {self.tiling.holder} holds on {arch}"
            )
            return Refusal(Reason.SHAPE, detail)
        read = [spec.dtype for name, spec in signature.tensors.items() if roles[name] is Role.READ]
        widest = max(read, key=lambda dtype: dtype.itemsize)
        key = tuning.Key(signature.op, self.name, width, dtype_name(widest))
        tuned = tuning.tile_for(
            key, signature.device, arch, functools.partial(fault, self, width, widest, arch)
        )
        tile = tuned or self.built_in_tile(width, widest, arch)
        if tile is None:
            return Refusal(Reason.SHAPE, f"this card has no room for a plan for rows of {width} elements")
        pool = 0
        if self.tiling.pools:
            rows = next(iter(signature.tensors.values())).shape[-2]
            shared_out = pooled(tile, rows, arch)
            if shared_out is None or not self.fits(shared_out, widest, arch):
                return Refusal(Reason.SHAPE, f"no cluster on {arch} holds {rows} rows of {width} elements")
            tile, pool = shared_out, rows // shared_out.rows
        layout = self._layout(signature, tile.vector)
        options = signature.options._asdict() if signature.options else {}
        aligned = layout.misaligned.isdisjoint(self.operands.named(Role.READ, Role.WRITE))
        looks_ahead = self._looks_ahead(tile, width * widest.itemsize, aligned)
        plan = RowPlan(
            kernel=f"{self.body.__module__}:{self.body.__name__}",
            width=width,
            tile=tile,
            sums=self.sums,
            aligned=aligned,
            line=LINE_BYTES,
            skewed=not aligned or any(width * dtype.itemsize % LINE_BYTES for dtype in read),
            backwards=self.backwards,
            lookahead=int(LOOKAHEAD_BYTES * arch.appetite) if looks_ahead else 0,
            levels=len(layout.sizes),
            operands=tuple(self._operand(name, signature, layout) for name in signature.tensors),
            pool=pool,
            scalars=tuple(name for name, value in options.items() if isinstance(value, float)),
            constants={name: value for name, value in options.items() if not isinstance(value, float)},
            key=key,
            tuned=tuned is not None,
            batched=any(
                roles[n] is Role.COLUMN_SUM and len(s.shape) > 1 for n, s in signature.tensors.items()
            ),
            copies=tuple(layout.copies),
        )
        return _staged(plan, arch)

    def built_in_tile(self, width: int, dtype: torch.dtype, arch: Arch) -> Tile | None:
        tiles = self.tiling.tiles(width, dtype.itemsize, arch)
        return next((t for t in tiles if t.cluster <= arch.max_cluster and self.fits(t, dtype, arch)), None)

    def build(self, plan: RowPlan, signature: Signature) -> Launcher:
        return self.build_together([(plan, signature)])

    def build_together(self, calls: Sequence[tuple[RowPlan, Signature]]) -> Launcher:
        """One launch for calls of one width and dtype. It takes the operands of each in turn."""
        from cutekernels.ops._cute.launch import Share, launcher

        shares = [Share(plan, self._layout(sign, plan.tile.vector), sign) for plan, sign in calls]
        count = len(self.operands.roles)
        if all(share.layout.rows * share.layout.width for share in shares):
            launch = launcher(shares)
            for index, share in enumerate(shares):
                launch = adapt(launch, share.layout, self.operands, index * count)
            return launch
        if len(calls) == 1:
            return zero_outputs(self.operands)
        launches = [self.build(*call) for call in calls]
        return lambda *tensors: [
            each(*tensors[i * count : (i + 1) * count]) for i, each in enumerate(launches)
        ]

    def _operand(self, name: str, signature: Signature, layout: Layout) -> Operand:
        role, spec = self.operands.roles[name], signature.tensors[name]
        if role is Role.TABLE:
            return Operand(name, role, spec.dtype, spec.shape[-1], name not in layout.misaligned)
        return Operand(name, role, spec.dtype, numbers_per_row(signature, name) if role in PER_ROW else 0)

    def fits(self, tile: Tile, dtype: torch.dtype, arch: Arch) -> bool:
        """Judged for misaligned rows of every operand, so that the choice of tile depends on neither."""
        operands = tuple(Operand(name, role, dtype) for name, role in self.operands.roles.items())
        pool = arch.max_cluster * self.tiling.pools
        staged = dataclasses.replace(tile, stages=1)
        worst = Footprint(staged, self.sums, False, operands, line=GRANULE_BYTES, skewed=True, pool=pool)
        blocks = max(tile.resident, 1)
        return blocks <= arch.max_blocks(tile.threads) and worst.shared_bytes <= arch.shared_bytes_each(
            blocks
        )

    def _looks_ahead(self, tile: Tile, row_bytes: int, aligned: bool) -> bool:
        """A block loads nothing while it sums a row that it holds, or realigns one and awaits its numbers."""
        if tile.resident or row_bytes <= 1024:  # Narrow rows would take too many requests.
            return False
        return tile.parts == 1 if self.sums else not aligned and bool(self.operands.named(Role.ROW_INPUT))

    def _layout(self, signature: Signature, vector: int) -> Layout:
        return lay_out(signature, self.operands, vector=vector, levels=MAX_LEVELS, realigns=True)


def row_kernel(
    operands: Operands, tiling: Tiling, sums: int = 0, backwards: bool = False
) -> Callable[[Callable[..., None]], RowKernel]:
    """`sums` is the most values that the body reduces over a row at once."""

    def wrap(body: Callable[..., None]) -> RowKernel:
        name = f"{body.__module__.split('.')[2]}.{body.__name__}"
        return RowKernel(name, body, operands, tiling, sums and next_power_of_two(sums), backwards)

    return wrap


def _staged(plan: RowPlan, arch: Arch) -> RowPlan:
    """With the stages that it needs, or that it has room for."""

    def with_stages(count: int) -> RowPlan:
        return dataclasses.replace(plan, tile=dataclasses.replace(plan.tile, stages=count))

    resident = plan.tile.resident
    if not resident and plan.aligned:  # Other rows are realigned on their way out of shared memory.
        return plan
    room = arch.shared_bytes_each(max(resident, 1))
    if with_stages(1).shared_bytes > room:
        plan = dataclasses.replace(plan, line=GRANULE_BYTES)
    if not resident:
        return with_stages(1)
    column_bytes = sum(operand.itemsize for operand in plan.having(Role.READ))
    held = resident * plan.tile.rows * plan.tile.block_columns * column_bytes
    wanted = plan.tile.stages or ceil_div(int(STAGED_BYTES * arch.appetite), held)
    return with_stages(min(wanted, (room - plan.staging_offset) // plan.stage_bytes, MAX_STAGES))
