"""The host side of a row kernel: its grid, its scratch memory and its arguments."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from cutekernels.core.layout import Layout, rank_rows, through_copies
from cutekernels.core.operands import STRIDED, Role
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.arch import arch_of
from cutekernels.dispatch.signature import Signature
from cutekernels.engines.cute.launching import add_launch
from cutekernels.engines.cute.occupancy import on_card, resident_clusters
from cutekernels.engines.cute.row.plan import RowPlan
from cutekernels.replay.recording import Recording
from cutekernels.replay.specs import TensorSpec
from cutekernels.replay.symbols import minimum

# The rows of a batch are divided among clusters by their number alone, so that no batch depends on the
# others.
_BATCH_TURNS = 32
_MAX_BATCH_CLUSTERS = 128


class Member(NamedTuple):
    """One of the calls that a launch serves."""

    plan: RowPlan
    layout: Layout
    signature: Signature


def launch(members: Sequence[Member], steps: Recording) -> None:
    """The values are in the order that a RowProgram unpacks."""
    device = members[0].signature.device
    index, arch = device.index, arch_of(device)
    assert arch is not None

    values: list[float] = []
    partials, all_rows = 0, sum(member.layout.rows for member in members)
    for plan, layout, signature in members:
        rows = layout.rows // layout.batches
        clusters = ceil_div(rows, plan.tile.rows)
        if plan.batched:
            clusters = minimum(ceil_div(clusters, _BATCH_TURNS), _MAX_BATCH_CLUSTERS)
        elif plan.tile.resident:
            room = on_card(arch, device).shared_bytes_each(plan.tile.resident)
            resident = resident_clusters(index, plan.tile.cluster, plan.tile.resident, room)
            clusters = minimum(clusters, max(resident * rows // all_rows, 1))
        values += [clusters, layout.batches, rows, 4 * partials, *layout.sizes]
        values += [stride * op.itemsize for op in plan.having(*STRIDED) for stride in layout.strides[op.name]]
        values += plan.pack_options(signature.options)
        partials += len(plan.having(Role.COLUMN_SUM)) * layout.batches * clusters * plan.tile.columns
    with contextlib.ExitStack() as copies:
        tensors: list[TensorSpec] = []
        for plan, layout, signature in members:
            own = copies.enter_context(through_copies(signature, layout.copies, steps))
            for mask in plan.having(Role.MASK) if plan.ranked else ():
                ranks = own[mask.name].new_empty((layout.rows,), torch.int64)
                steps.add(rank_rows, own[mask.name], ranks)
                own[mask.name] = ranks
            tensors += own.values()
        if any(member.plan.having(Role.COLUMN_SUM) for member in members):
            tensors.append(tensors[0].new_empty((partials,), torch.float32))
        add_launch(steps, [member.plan for member in members], values, tensors)
