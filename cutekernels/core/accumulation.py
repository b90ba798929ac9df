"""When a backward pass may add to a parameter's `.grad` itself, which spares autograd a kernel for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import accumulates_everywhere, has_gradient_hooks, has_ranks, is_in_backward


def totals_of(node: Any, edges: Sequence[int]) -> tuple[Tensor, ...]:
    """The `.grad` of the leaf behind each of these edges; or none, if anything could tell the difference."""
    if not (edges and is_in_backward() and accumulates_everywhere()) or torch.is_anomaly_enabled():
        return ()
    following = node.next_functions
    accumulators, totals = [following[edge][0] for edge in edges], []
    for accumulator in accumulators:
        leaf: Any = getattr(accumulator, "variable", None)
        total = None if leaf is None else leaf.grad
        if type(total) is not Tensor or not _is_like(total, leaf) or has_gradient_hooks(leaf):
            return ()
        totals.append(total)
    if len(set(map(id, totals))) < len(totals) or may_race(totals[0].device):
        return ()
    return () if any(map(_has_hooks, (node, *accumulators))) else tuple(totals)


def may_race(device: torch.device) -> bool:
    """Autograd orders its own sums: on the CPU by a lock, and on a GPU on each leaf's stream.

    We cannot tell which stream that is. DDP keeps the one that it was built on, and reads the sum there.
    """
    return device.type != "cuda" or has_ranks() or bool(torch.cuda.current_stream(device).cuda_stream)


def _is_like(total: Tensor, leaf: Any) -> bool:
    """Whether it can stand where the op would have made a new gradient."""
    is_dense = not total.is_sparse and total.is_contiguous() and not total.data_ptr() % 16
    return is_dense and leaf.requires_grad and total.dtype == leaf.dtype and not total.requires_grad


def _has_hooks(node: Any) -> bool:
    """In Python. Only a new hook's handle leads to the others."""
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False
