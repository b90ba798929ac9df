"""The host side of a row kernel: its grid, its scratch memory and its arguments."""

import torch
import tvm_ffi
from torch import Tensor

from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.signature import Launcher, Signature
from cutekernels.ops._cute import jit
from cutekernels.ops._cute.occupancy import resident_clusters
from cutekernels.ops._cute.plan import RowPlan
from cutekernels.ops._layout import Layout, rank_rows
from cutekernels.ops._operands import Role
from cutekernels.ops._plan import ceil_div


def launcher(plan: RowPlan, layout: Layout, signature: Signature) -> Launcher:
    """Tensors go to the kernel as bare addresses. All else is fixed by the signature, and packed once."""
    tile, device = plan.tile, signature.device
    index = device.index
    kernel = jit.load(plan, Arch(*torch.cuda.get_device_capability(device)))

    clusters = ceil_div(layout.rows, tile.rows)
    if tile.resident:
        clusters = min(clusters, resident_clusters(index, tile.cluster, tile.resident))
    strides = [
        stride * operand.itemsize
        for operand in plan.having(Role.READ, Role.WRITE)
        for stride in layout.strides[operand.name]
    ]
    scalars = [getattr(signature.options, name) for name in plan.scalars]
    fixed = tvm_ffi.convert((clusters, layout.rows, *layout.sizes, *strides, *scalars))
    partials = len(plan.having(Role.COLUMN_SUM)) * clusters * tile.columns
    current_device, current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream

    def launch(*tensors: Tensor | None) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(*tensors)
        if partials:
            tensors += (torch.empty(partials, dtype=torch.float32, device=device),)
        kernel(fixed, current_stream(index), *[t.data_ptr() for t in tensors if t is not None])

    if not plan.ranked:
        return launch
    mask = [operand.role for operand in plan.operands].index(Role.MASK)

    def launch_ranked(*tensors: Tensor | None) -> None:
        present = [tensor for tensor in tensors if tensor is not None]
        present[mask] = rank_rows(present[mask])
        launch(*present)

    return launch_ranked
