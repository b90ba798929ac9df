"""Turns a window kernel's body into an implementation for the dispatcher."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from cutekernels.core.layout import Layout, lay_out, through_copies, width_of, zero_outputs
from cutekernels.core.operands import Operands, Role
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.arch import WARP, Arch
from cutekernels.dispatch.records import Reason, dtype_name
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.engines.cute import tuning
from cutekernels.engines.cute.kernel import Kernel, name_of
from cutekernels.engines.cute.launching import add_launch
from cutekernels.engines.cute.occupancy import resident_clusters
from cutekernels.engines.cute.plan import Key, split_options
from cutekernels.engines.cute.window.plan import BOUNDARIES, STEP, Operand, Tile, WindowPlan
from cutekernels.replay.recording import Recording

MAX_WINDOW = 4  # The registers hold no more.
MAX_TOKENS = 2**30  # So that an index has 32 bits, even past the last run's end.
CHANNEL_UNIT = 8
_CHOICES = {
    "vector": (4, 8),
    "steps": (0, 2, 4, 8, 16, 32),
    "stages": (2, 3, 4),
    "threads": (WARP, 2 * WARP, 4 * WARP),
    "resident": (2, 3, 4, 6, 8, 12, 16),
}


@dataclasses.dataclass(frozen=True)
class WindowKernel(Kernel):
    """Its body takes a thread's Run, the options, and the operands. The option `width` is the window's.

    The READ and WRITE operands are [batch, tokens, channels], in one dtype. A PARAMETER or a COLUMN_SUM is a
    vector, in which each channel's elements are adjacent.
    """

    tile_type = Tile

    tile: Tile  # The built-in one, for 16-bit tensors.
    delays: bool  # Whether a token's result depends on those whose windows it is in.

    def plan(self, signature: Signature, arch: Arch) -> WindowPlan | Refusal:
        channels, width, first = width_of(signature), signature.options.width, signature.first
        if width > MAX_WINDOW:
            return Refusal(Reason.SHAPE, f"a width of {width} exceeds the {MAX_WINDOW} that a thread holds")
        if channels % CHANNEL_UNIT:
            return Refusal(Reason.SHAPE, f"{channels} channels are not a multiple of {CHANNEL_UNIT}")
        if (tokens := first.shape[0] * first.shape[1]) > MAX_TOKENS:
            return Refusal(Reason.SHAPE, f"{tokens} tokens exceed the {MAX_TOKENS} that a kernel counts")
        key = Key(signature.op, self.name, channels, dtype_name(first.dtype))
        tuned = tuning.tile_for(self, key, signature.device, arch)
        tile = tuned or self._built_in_tile(key)
        return WindowPlan(
            kernel=self.path,
            name=signature.kernel_name,
            tile=tile,
            key=key,
            tuned=tuned is not None,
            channels=channels,
            delay=width - 1 if self.delays else 0,
            operands=tuple(self._operand(name, signature) for name in signature.tensors),
            copies=tuple(_layout(signature, tile).copies),
            **split_options(signature.options),
        )

    def launch(self, plan: WindowPlan, signature: Signature, steps: Recording) -> None:
        layout = _layout(signature, plan.tile)
        if not layout.rows * layout.width:
            return zero_outputs(signature, steps)
        length = STEP * (plan.tile.steps or _resident_steps(plan, layout.rows, signature.device)) - plan.delay
        runs, boundaries = ceil_div(layout.rows, length), signature.tensors.get(BOUNDARIES)
        spacing = signature.first.shape[1] if boundaries is None else boundaries.shape[0]
        pitches = [layout.strides.get(each.name, (0,))[0] * each.dtype.itemsize for each in plan.operands]
        values = [runs, length, layout.rows, spacing, *pitches, *plan.pack_options(signature.options)]
        with through_copies(signature, layout.copies, steps) as tensors:
            sums = [tensors[each.name] for each in plan.having(Role.COLUMN_SUM)]
            partials = [each.new_empty((runs, *each.shape), torch.float32) for each in sums]
            add_launch(steps, [plan], values, [*tensors.values(), *partials])

    def fault(self, key: Key, arch: Arch, tile: Tile) -> str | None:
        for field, choices in _CHOICES.items():
            if getattr(tile, field) not in choices:
                return f"{field} must be one of {choices}"
        if (access := tile.vector * getattr(torch, key.dtype).itemsize) > 16:
            return "a vector must not exceed 16 bytes"
        staged = tile.stages * STEP * tile.threads * access * len(self.operands.named(Role.READ))
        if staged > arch.shared_bytes_each(1) or tile.resident > arch.max_blocks(tile.threads):
            return f"an SM of {arch} has no room for it"
        return None

    def candidates(self, key: Key, arch: Arch) -> list[Tile]:
        built_in = dataclasses.astuple(self._built_in_tile(key))

        def changes(fields: tuple[int, ...]) -> int:
            return sum(one != other for one, other in zip(fields, built_in, strict=True))

        near = (fields for fields in itertools.product(*_CHOICES.values()) if changes(fields) <= 2)
        tiles = (Tile(*fields) for fields in sorted(near, key=changes))
        return [tile for tile in tiles if not self.fault(key, arch, tile)]

    def _built_in_tile(self, key: Key) -> Tile:
        vector = min(self.tile.vector, 16 // getattr(torch, key.dtype).itemsize)
        return dataclasses.replace(self.tile, vector=vector)

    def _operand(self, name: str, signature: Signature) -> Operand:
        role, spec, channels = self.operands.roles[name], signature.tensors[name], width_of(signature)
        per_channel = int(spec.shape[-1]) // channels if channels and name != BOUNDARIES else 0
        return Operand(name, role, spec.dtype, per_channel)


def window_kernel(
    operands: type[Operands[Any]], tile: Tile, delays: bool = False
) -> Callable[[Callable[..., None]], WindowKernel]:
    return lambda body: WindowKernel(name_of(body), body, operands, tile, delays)


def _layout(signature: Signature, tile: Tile) -> Layout:
    return lay_out(signature, vector=tile.vector, levels=1, realigns=False)


def _resident_steps(plan: WindowPlan, tokens: int, device: torch.device) -> int:
    """The fewest with which the card holds all the runs at once."""
    blocks = resident_clusters(device.index, 1, plan.tile.resident, plan.shared_bytes)
    return ceil_div(ceil_div(tokens, max(blocks // plan.across, 1)) + plan.delay, STEP)
