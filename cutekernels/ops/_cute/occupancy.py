"""How large a persistent grid can be with all of its blocks running at once."""

import functools
from typing import Any

import torch
from cuda.bindings import driver

from cutekernels.dispatch.arch import Arch

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"


@functools.cache
def resident_clusters(device: int, arch: Arch, cluster: int, blocks_per_sm: int) -> int:
    if cluster == 1:
        return torch.cuda.get_device_properties(device).multi_processor_count * blocks_per_sm
    # A cluster must fit in one GPC, and only the driver knows their sizes. It is asked about an empty
    # kernel, with so much shared memory that just `blocks_per_sm` blocks fit on an SM.
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = cluster, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 32, 1, 1
    shared_bytes = arch.shared_bytes_each(blocks_per_sm)
    config.sharedMemBytes = shared_bytes
    shape = driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = cluster, 1, 1
    config.attrs, config.numAttrs = [shape], 1

    # Autograd's thread may have no context yet.
    _call(driver.cuCtxPushCurrent, _call(driver.cuDevicePrimaryCtxRetain, device))
    try:
        probe, attribute = _probe(device), driver.CUfunction_attribute
        _call(
            driver.cuFuncSetAttribute,
            probe,
            attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            shared_bytes,
        )
        _call(
            driver.cuFuncSetAttribute, probe, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
        )
        clusters = _call(driver.cuOccupancyMaxActiveClusters, probe, config)
    finally:
        _call(driver.cuCtxPopCurrent)
        _call(driver.cuDevicePrimaryCtxRelease, device)
    if not clusters:
        raise RuntimeError(f"cuda:{device} has no room for a cluster of {cluster} blocks")
    return clusters


@functools.cache
def _probe(device: int) -> Any:
    """The empty kernel, in the current context. It stays loaded: unloading would wait for the GPU."""
    return _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, _EMPTY_KERNEL), b"probe")


def _call(function: Any, *args: Any) -> Any:
    status, *results = function(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
