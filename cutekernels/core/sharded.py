"""Runs an op on each rank's shards of DTensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.definition import Cut, Definition
from cutekernels.core.tensors import Tensors


class Sharding(NamedTuple):
    mesh: Any
    cuts: Sequence[Cut | None]  # For each dimension of the mesh. With None, its ranks all do the same.


def is_sharded(*tensors: Any) -> bool:
    return any(isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh") for tensor in tensors)


def refuse_sharded(name: str, *tensors: Any) -> None:
    if is_sharded(*tensors):
        raise ValueError(f"{name} cannot be used with DTensors")


def on_shards(
    op: Definition[Any, Any, Any], inputs: Tensors, options: Any, call: Callable[[Tensors, Sharding], Tensors]
) -> Tensors:
    """The op's results as DTensors. Inputs that are placed in a way that it cannot use are redistributed."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    inputs = _distributed(op.names_of(options), inputs)
    mesh, possible = inputs[0].device_mesh, op.cuts(op.name_inputs(inputs, options), options)
    cuts = [_choose(possible, inputs, axis) for axis in range(mesh.ndim)]

    def local(index: int, tensor: Any) -> Tensor:
        dims = [None if cut is None else cut.inputs[index] for cut in cuts]
        placed = [Replicate() if dim is None else Shard(dim) for dim in dims]
        # An input that all ranks use whole, each for its own shard, gets a part of its gradient from each.
        parts = [
            Partial() if cut is not None and dim is None else each
            for cut, dim, each in zip(cuts, dims, placed, strict=True)
        ]
        if list(tensor.placements) != placed:
            tensor = tensor.redistribute(mesh, placed)
        shard = tensor.to_local(grad_placements=parts)
        return shard.wait() if hasattr(shard, "wait") else shard  # A collective may still be running.

    def whole(shard: Tensor, like: Tensor) -> Tensor:
        dims = [None if cut is None or not like.ndim else cut.results for cut in cuts]
        placed = [Replicate() if dim is None else Shard(dim) for dim in dims]
        return DTensor.from_local(shard, mesh, placed, shape=like.shape, stride=like.stride())

    shards = tuple(None if tensor is None else local(index, tensor) for index, tensor in enumerate(inputs))
    results = call(shards, Sharding(mesh, cuts))
    likes = op.outputs_for(tuple(map(_on_meta, inputs)), options)
    return tuple(None if shard is None else whole(shard, likes[index]) for index, shard in enumerate(results))


def _distributed(names: Sequence[str], inputs: Tensors) -> Tensors:
    """A plain tensor that needs no gradient is taken to be the same on all ranks."""
    from torch.distributed.tensor import DTensor

    first = next(index for index, tensor in enumerate(inputs) if is_sharded(tensor))
    mesh = inputs[first].device_mesh
    for index, (name, tensor) in enumerate(zip(names, inputs, strict=False)):
        if is_sharded(tensor):
            if tensor.device_mesh != mesh:
                raise ValueError(
                    f"{name} must be on the mesh of {names[first]}, {mesh}; got {tensor.device_mesh}"
                )
        elif tensor is not None and (index == 0 or tensor.requires_grad):
            raise TypeError(f"{name} must be a DTensor, since {names[first]} is one; got a plain tensor")
    return tuple(t if t is None or is_sharded(t) else DTensor.from_local(t, mesh) for t in inputs)


def _choose(cuts: Sequence[Cut], inputs: Tensors, axis: int) -> Cut | None:
    """The first cut along which some input is sharded already."""
    from torch.distributed.tensor import Shard

    for cut in cuts:
        for tensor, dim in zip(inputs, cut.inputs, strict=True):
            if tensor is not None and dim is not None and tensor.placements[axis] == Shard(dim):
                return cut
    return None


def _on_meta(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def sum_over_shards(value: Tensor, like: Any) -> Tensor:
    """From a number for this rank's shard of `like`, the sum for the whole tensor."""
    if not is_sharded(like):
        return value
    from torch.distributed.tensor import DTensor, Partial

    parts = [each if each.is_replicate() else Partial() for each in like.placements]
    return DTensor.from_local(value, like.device_mesh, parts).full_tensor()
