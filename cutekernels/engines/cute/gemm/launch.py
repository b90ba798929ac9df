"""The host side of a GEMM: its grid and its arguments."""

from cutekernels.core.operands import Role
from cutekernels.core.sizes import ceil_div
from cutekernels.dispatch.signature import Launcher, Signature
from cutekernels.engines.cute import launching
from cutekernels.engines.cute.gemm.plan import GemmPlan, pitch_of
from cutekernels.engines.cute.gemm.tile import ITEMSIZE, STEP_DEPTH
from cutekernels.engines.cute.occupancy import resident_clusters


def launcher(plan: GemmPlan, signature: Signature) -> Launcher:
    specs, tile, first = signature.tensors, plan.tile, plan.terms[0]
    (m, k), n = specs[first.left].shape, specs[str(first.right[0])].shape[0]
    if not m:
        return lambda *tensors: None
    assert all(specs[each.name].shape[1] >= ceil_div(n, plan.width) for each in plan.having(Role.PARTIAL))
    cluster_rows = tile.cluster * tile.m
    down, across = ceil_div(m, cluster_rows), ceil_div(n, plan.width)
    resident = resident_clusters(signature.device.index, tile.cluster, 1, plan.shared_bytes)
    groups = ceil_div(down, max(tile.group * 2**20 // (cluster_rows * k * ITEMSIZE), 1))
    group_down, ks = ceil_div(down, groups), [specs[term.left].shape[1] for term in plan.terms]
    values = [m, n, min(resident, down * across), down * across, down, group_down, group_down * across]
    values += [*ks, *(ceil_div(each, STEP_DEPTH) for each in ks)]
    transposed = [name for term in plan.terms for name in term.right if plan.transposed]
    for operand in plan.operands:
        spec = specs[operand.name]
        if operand.role is Role.FACTOR:
            values.append(pitch_of(spec, along=0 if operand.name in transposed else 1))
        else:
            values.append(spec.strides[0] * spec.dtype.itemsize if spec.shape else 0)
    return launching.launcher([plan], signature.device, [*values, *plan.pack_options(signature.options)])
