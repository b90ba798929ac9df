"""Compiles FlashAttention-4's kernels ahead of the calls that need them. Needs no GPU."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from cutekernels import _compat
from cutekernels.dispatch.records import Call, dtype_name
from cutekernels.engines.cute import flash
from cutekernels.ops.attention.library import LibraryPlan
from cutekernels.ops.attention.nvidia_cutedsl import function_for
from cutekernels.ops.attention.operands import AttentionOptions


class FlashPass(NamedTuple):
    """All that FlashAttention-4 reads to choose the kernels of one pass. Lengths are among that."""

    phase: str
    options: AttentionOptions
    dtype: torch.dtype
    query: tuple[int, ...]  # This and the next are [batch, heads, tokens, the kernel's head size].
    value: tuple[int, ...]
    sinks: torch.dtype | None
    boundaries: int  # The length of `cu_seqlens`, or 0.

    def __str__(self) -> str:
        return f"{flash.NAME} {self.phase}, {'x'.join(map(str, self.query))} {dtype_name(self.dtype)}"


def passes_in(calls: Iterable[Call]) -> list[FlashPass]:
    """Those that FlashAttention-4 would run, each once."""
    ours = (call for call in calls if isinstance(call.plan, LibraryPlan) and call.plan.library == flash.NAME)
    return [each for each in dict.fromkeys(map(_pass_of, ours)) if all(each.query + each.value)]


def compile_pass(target: flash.Target, wanted: FlashPass) -> None:
    """Fill the disk cache. It is for a process of its own, which it gives over to `flash.pretend`."""
    flash.pretend(target)
    if problem := flash.import_problem():
        raise RuntimeError(problem)
    function = function_for(wanted.phase, wanted.options)
    with _compat.FakeTensorMode():
        function(**_operands(wanted))


def _pass_of(call: Call) -> FlashPass:
    query, _, value = call.shapes[:3]
    vectors = list(zip(call.shapes[3:], call.dtypes[3:], strict=True))
    return FlashPass(
        call.phase,
        call.plan.options,
        call.dtypes[0],
        (*query[:3], call.plan.head_size),
        (*value[:3], call.plan.value_size),
        next((dtype for _, dtype in vectors if dtype.is_floating_point), None),
        next((shape[0] for shape, dtype in vectors if not dtype.is_floating_point), 0),
    )


def _operands(wanted: FlashPass) -> dict[str, Tensor]:
    """As `Library.step` takes them."""
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = wanted.query, wanted.value
    rows = () if wanted.boundaries else (batch,)

    def empty(*shape: int, dtype: torch.dtype = wanted.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cuda:0")

    tensors = {
        "query": empty(*rows, queries, heads, size),
        "key": empty(*rows, keys, key_heads, size),
        "value": empty(*rows, keys, key_heads, value_size),
        "y": empty(*rows, queries, heads, value_size),
    }
    if wanted.phase == "backward":
        tensors |= {f"d{name}": tensor for name, tensor in tensors.items()}
    if wanted.sinks:
        tensors["sinks"] = empty(heads, dtype=wanted.sinks)
    if wanted.boundaries:
        tensors["cu_queries"] = tensors["cu_keys"] = empty(wanted.boundaries, dtype=torch.int32)
    return tensors | {"lse": empty(*rows, heads, queries, dtype=torch.float32)}
