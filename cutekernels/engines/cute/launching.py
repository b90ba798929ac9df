"""Calls a compiled kernel of any kind."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import tvm_ffi
from torch import Tensor

from cutekernels._compat import current_device, current_raw_stream, empty_strided_cuda
from cutekernels.dispatch.arch import arch_of
from cutekernels.dispatch.signature import BY_ADDRESS, Launcher
from cutekernels.engines.cute import jit
from cutekernels.engines.cute.plan import Plan


def launcher(
    plans: Sequence[Plan], device: torch.device, values: Sequence[float], scratch: int = 0
) -> Launcher:
    """The kernel takes `values`, which are packed once; the stream; and the bare address of each tensor.

    With `scratch`, a last address is that of as many fp32 elements.
    """
    index, arch, fixed = device.index, arch_of(device), tvm_ffi.convert(tuple(values))
    assert arch is not None
    loaded = jit.load(plans, arch)

    kernel: Callable[..., None]

    def launch_first(*arguments: Any) -> None:
        nonlocal kernel
        with jit.first_launch:
            loaded(*arguments)
        kernel = loaded

    kernel = launch_first

    def launch(*tensors: Tensor | None) -> None:
        if current_device() != index:
            with torch.cuda.device(index):
                return launch(*tensors)
        if scratch:
            tensors += (empty_strided_cuda((scratch,), (1,), torch.float32),)
        kernel(fixed, current_raw_stream(index), *[t.data_ptr() for t in tensors if t is not None])

    setattr(launch, BY_ADDRESS, True)
    return launch
