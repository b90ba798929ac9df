"""Plans and launches the rule's Triton kernels. This module works without the compiler."""

import dataclasses
import pkgutil

import torch

from cutekernels.core.layout import dense_copies, through_copies
from cutekernels.core.sizes import next_power_of_two
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.records import Reason
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.engines.triton.kernel import VECTOR, Grid, on_device
from cutekernels.ops.delta_rule.operands import CHUNK, count_samples
from cutekernels.replay.recording import Recording
from cutekernels.replay.specs import TensorSpec

MAX_KEY_SIZE = 256  # A program holds whole keys.
# For a block of 32 on Hopper, the assembler in Triton 3.6 gives `wgmma` an undefined descriptor.
_LEAST_KEY_BLOCK = 64
# The kernels follow these operands' strides from token to token, and take all else contiguous.
_HEADS = "query", "key", "value", "y", "errors", "dquery", "dkey", "dvalue", "dy"


@dataclasses.dataclass(frozen=True)
class RulePlan:
    key_block: int  # It spans a key.
    step: int  # The part of any other dimension that a product takes at once.
    stages: int  # Of the loads in a scan.
    warps: int
    copies: tuple[str, ...]

    def __str__(self) -> str:
        copies = (f"copies:{name}" for name in self.copies)
        return " ".join([f"key_block={self.key_block} step={self.step} warps={self.warps}", *copies])


@dataclasses.dataclass(frozen=True)
class _RuleKernel:
    function: str  # "module:name", in this package, of a function of a Grid and of the operands.

    def plan(self, signature: Signature, arch: Arch | None) -> RulePlan | Refusal:
        """Every plan fits in the 99 KiB of shared memory that the smallest cards have."""
        key = signature.operands.key
        if (size := int(key.shape[3])) > MAX_KEY_SIZE:
            return Refusal(Reason.SHAPE, f"a key size of {size} exceeds the limit of {MAX_KEY_SIZE}")
        key_block, is_fp32 = max(next_power_of_two(size), _LEAST_KEY_BLOCK), key.dtype == torch.float32
        step = (16 if is_fp32 else 32) if arch else CHUNK  # The interpreter's time goes by steps.
        stages, warps = (1, 8) if is_fp32 or key_block > 128 else (2, 4)
        copies = (name for name, spec in signature.tensors.items() if not _is_addressable(name, spec))
        return RulePlan(key_block, step, stages, warps, tuple(copies))

    def launch(self, plan: RulePlan, signature: Signature, steps: Recording) -> None:
        function = pkgutil.resolve_name(f"{__name__}.{self.function}")
        with through_copies(signature, dense_copies(signature, plan.copies), steps) as tensors:
            operands = dataclasses.replace(signature.operands, **tensors)
            grid = _grid(plan, signature._replace(operands=operands))
            steps.add(on_device(signature.device, function), grid, operands)


solve = _RuleKernel("systems:solve")
scan = _RuleKernel("scans:scan")
scan_back = _RuleKernel("scans:scan_back")
gradients = _RuleKernel("pairs:gradients")


def _grid(plan: RulePlan, signature: Signature) -> Grid:
    """Its tiles are the batch's slots, and its blocks the samples."""
    t, tensors = signature.operands, signature.tensors
    (batch, slots, heads, *_), (_, tokens, key_heads, key_size) = t.factors.shape, t.key.shape
    samples = count_samples(t.key, t.cu_seqlens)
    arguments = {"token_count": tokens, "slot_count": slots, "sample_count": samples, "num_warps": plan.warps}
    arguments |= {"HEADS": int(heads), "KEY_HEADS": int(key_heads), "KEY_SIZE": int(key_size)}
    arguments |= {"KEY_BLOCK": plan.key_block, "STEP": plan.step, "STAGES": plan.stages}
    for name in filter(tensors.__contains__, _HEADS):
        arguments[f"{name}_stride"] = _token_stride(tensors[name]) // _unit(tensors[name])
        if name in ("value", "dy"):
            arguments["VALUE_SIZE"] = int(tensors[name].shape[3])
    options = signature.options._asdict() if signature.options else {}
    return Grid(signature.kernel_name, batch * slots, samples, 0, options | arguments | vars(t))


def _is_addressable(name: str, spec: TensorSpec) -> bool:
    """The compiler must know the same of every call's alignment, or it might sum in another order."""
    if spec.misalignment % 16:
        return False
    if name not in _HEADS:
        return spec.is_contiguous()
    (_, tokens, _, size), stride = spec.shape, _token_stride(spec)
    dims = zip(spec.shape, spec.strides, (tokens * stride, stride, size, 1), strict=True)
    return not stride % _unit(spec) and all(count == 1 or found == wanted for count, found, wanted in dims)


def _token_stride(heads: TensorSpec) -> int:
    """The kernels take the batch's rows as one run of tokens."""
    return heads.strides[0 if heads.shape[1] == 1 else 1]


def _unit(heads: TensorSpec) -> int:
    return 1 if heads.shape[3] % VECTOR else VECTOR
