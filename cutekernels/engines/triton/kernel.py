"""Turns a Triton launch function into an implementation for the dispatcher."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from cutekernels.core.layout import Layout, lay_out, numbers_per_row, through_copies, zero_outputs
from cutekernels.core.lists import CHUNK_BYTES, SUMS_FOR_A_CHUNK
from cutekernels.core.operands import PER_ROW, Role
from cutekernels.core.sizes import ceil_div, next_power_of_two
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.signature import Signature
from cutekernels.replay.recording import Recording
from cutekernels.replay.symbols import minimum

if TYPE_CHECKING:
    from triton import JITFunction

# Triton picks the order of a sum from what it knows of alignment. So that it knows the same for every
# call at one width, rows of whole vectors are always aligned (by a copy if need be), and others never are.
VECTOR = 8
MAX_BLOCK = 16384
SPLIT_BLOCK = 4096  # For rows wider than MAX_BLOCK, which are read twice.
MIN_TILE = 2048
INTERPRETED_TILE = 32768  # The interpreter's time goes by programs, not by elements.


@dataclasses.dataclass(frozen=True)
class TritonPlan:
    width: int
    block: int  # Columns that a program holds at once.
    rows: int  # Rows that it holds side by side.
    warps: int
    aligned: bool
    copies: tuple[str, ...]

    def __str__(self) -> str:
        copies = (f"copies:{name}" for name in self.copies)
        return " ".join([f"block={self.block} rows={self.rows} warps={self.warps}", *copies])


@dataclasses.dataclass(frozen=True)
class Grid:
    """What a launch function needs to know about its call."""

    name: str  # Of its kernels, in a profiler.
    tiles: int  # Of `plan.rows` rows each.
    blocks: int  # In each row.
    residents: int  # Programs that divide the tiles among them in a persistent kernel.
    arguments: dict[str, Any]  # All that the kernels can take by name: operands, options, sizes and strides.

    def launch(self, kernel: Callable[[str], "JITFunction"], grid: tuple[int, ...], **others: object) -> None:
        named, known = kernel(self.name), self.arguments | others
        arguments = {name: known[name] for name in named.arg_names}
        # Triton's default for fusing multiplies and adds differs between versions.
        named[grid](**arguments, num_warps=known["num_warps"], enable_fp_fusion=True)


def on_device(device: torch.device, function: Callable[..., None]) -> Callable[..., None]:
    """Triton launches on the current GPU."""

    def launch(*args: object) -> None:
        with torch.cuda.device(device):
            function(*args)

    return launch if device.type == "cuda" else function


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """Kernels that take rows of any width."""

    function: str  # "module:name" of a function of a Grid and of the operands.
    max_block: int = MAX_BLOCK
    levels: int = 1  # Leading strides that the kernels can follow, up to three.
    min_tile: int = MIN_TILE  # Elements. Narrow rows lie side by side until there are so many.

    def plan(self, signature: Signature, arch: Arch | None) -> TritonPlan:
        layout = self._layout(signature)
        is_whole = layout.width <= self.max_block
        block = next_power_of_two(layout.width) if is_whole else min(SPLIT_BLOCK, self.max_block)
        rows = max(1, min((self.min_tile if arch else INTERPRETED_TILE) // block, 128))
        warps = max(4, min(block // 512, 16))
        return TritonPlan(layout.width, block, rows, warps, not layout.misaligned, tuple(layout.copies))

    def launch(self, plan: TritonPlan, signature: Signature, steps: Recording) -> None:
        layout, function = self._layout(signature), pkgutil.resolve_name(self.function)
        if not layout.rows * layout.width:
            return zero_outputs(signature, steps)
        with through_copies(signature, layout.copies, steps) as tensors:
            operands = dataclasses.replace(signature.operands, **tensors)
            grid = self._grid(plan, layout, signature._replace(operands=operands))
            steps.add(on_device(signature.device, function), grid, operands)

    def _layout(self, signature: Signature) -> Layout:
        return lay_out(signature, vector=VECTOR, levels=self.levels, realigns=False)

    def _grid(self, plan: TritonPlan, layout: Layout, signature: Signature) -> Grid:
        device = signature.device
        sms = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        tiles, blocks = ceil_div(layout.rows, plan.rows), ceil_div(plan.width, plan.block)
        residents = minimum(tiles, ceil_div(sms * 16 // plan.warps, blocks))
        arguments = {"count": layout.rows, "WIDTH": plan.width, "BLOCK": plan.block, "ROWS": plan.rows}
        arguments |= {"num_warps": plan.warps, "UNIT": VECTOR if plan.aligned else 1}
        *_, arguments["middle_count"], arguments["inner_count"] = 1, *layout.sizes
        for name, role in signature.operands.roles.items():
            strides = (0, 0, 0, *layout.strides.get(name, ()))[-3:]
            for level, stride in zip(("_outer", "_middle", ""), strides, strict=True):
                arguments[f"{name}{level}_stride"] = stride // arguments["UNIT"]
            if role in PER_ROW and name in signature.tensors:
                arguments[f"{name}_stride"] = numbers_per_row(signature, name)
            if role is Role.TABLE and name in signature.tensors:
                arguments["TABLE_WIDTH"] = int(signature.tensors[name].shape[-1])
        options = signature.options._asdict() if signature.options else {}
        arguments = {"TABLE_WIDTH": 0} | options | arguments | vars(signature.operands)
        return Grid(signature.kernel_name, tiles, blocks, residents, arguments)


@dataclasses.dataclass(frozen=True)
class ListKernel:
    """Kernels that take lists of tensors, with a program for each chunk."""

    function: str  # As for a RowKernel.

    def plan(self, signature: Signature, arch: Arch | None) -> TritonPlan:
        block = CHUNK_BYTES // signature.first.dtype.itemsize
        return TritonPlan(block, block, 1, SUMS_FOR_A_CHUNK, True, ())

    def launch(self, plan: TritonPlan, signature: Signature, steps: Recording) -> None:
        if chunks := signature.operands.places.shape[0]:
            sizes = {"BLOCK": plan.block, "LISTS": len(signature.options.lists), "num_warps": plan.warps}
            arguments = signature.options._asdict() | sizes | vars(signature.operands)
            launch = on_device(signature.device, pkgutil.resolve_name(self.function))
            steps.add(launch, Grid(signature.kernel_name, chunks, 1, 0, arguments), signature.operands)
