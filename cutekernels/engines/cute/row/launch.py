"""The host side of a row kernel: its grid, its scratch memory and its arguments."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from cutekernels.core.layout import Layout, rank_rows
from cutekernels.core.operands import STRIDED, Role
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.arch import arch_of
from cutekernels.dispatch.signature import Launcher, Signature
from cutekernels.engines.cute import launching
from cutekernels.engines.cute.occupancy import on_card, resident_clusters
from cutekernels.engines.cute.row.plan import RowPlan

# The rows of a batch are divided among clusters by their number alone, so that no batch depends on the
# others.
_BATCH_TURNS = 32
_MAX_BATCH_CLUSTERS = 128


class Member(NamedTuple):
    """One of the calls that a launch serves."""

    plan: RowPlan
    layout: Layout
    signature: Signature


def launcher(members: Sequence[Member]) -> Launcher:
    """Tensors go to the kernel as bare addresses. All else is fixed by the signatures, and packed once."""
    device = members[0].signature.device
    index, arch = device.index, arch_of(device)
    assert arch is not None

    values: list[float] = []
    partials, all_rows = 0, sum(member.layout.rows for member in members)
    for plan, layout, signature in members:
        rows = layout.rows // layout.batches
        clusters = ceil_div(rows, plan.tile.rows)
        if plan.batched:
            clusters = min(ceil_div(clusters, _BATCH_TURNS), _MAX_BATCH_CLUSTERS)
        elif plan.tile.resident:
            room = on_card(arch, device).shared_bytes_each(plan.tile.resident)
            resident = resident_clusters(index, plan.tile.cluster, plan.tile.resident, room)
            clusters = min(clusters, max(resident * rows // all_rows, 1))
        values += [clusters, layout.batches, rows, 4 * partials, *layout.sizes]
        values += [stride * op.itemsize for op in plan.having(*STRIDED) for stride in layout.strides[op.name]]
        values += plan.pack_options(signature.options)
        partials += len(plan.having(Role.COLUMN_SUM)) * layout.batches * clusters * plan.tile.columns
    launch = launching.launcher([member.plan for member in members], device, values, scratch=partials)
    plan = members[0].plan
    if not plan.ranked:
        return launch
    mask = [operand.role for operand in plan.operands].index(Role.MASK)

    def launch_ranked(*tensors: Tensor | None) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        present[mask] = rank_rows(present[mask])
        launch(*present)

    return launch_ranked
