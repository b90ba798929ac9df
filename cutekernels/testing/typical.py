"""Each op as a training script calls it, at a given shape."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch

from cutekernels.testing import table
from cutekernels.testing.cases import NATIVE, Case, OpSpec, Options, Shape
from cutekernels.testing.table.projections import GATED_MLP, without_adapters

_OPTIONAL = ("bias", "shift_labels")
_TOKEN_MAJOR = dict.fromkeys(["q", "k", "dq_y", "dk_y"], "token-major")


def usual_shapes(op: OpSpec) -> list[Shape]:
    """Those of common models, with enough rows to fill a GPU."""
    if op.is_fused_linear:
        return [(2048, 4096, 128256)]
    if op == table.MOE_MLP:
        return [(8192, 2048, 1408)]
    if op.is_projection:
        return [(2048, 4096, 4096 if op != GATED_MLP else 14336)]
    if op in table.LOSSES:
        return [(1024, 128256)]
    if op.is_attention:
        return [(4, 32, 2048, 128)]
    if op.is_delta_rule:
        return [(4, 2048, 16, 128)]
    if op == table.CAUSAL_CONV1D:
        return [(4, 2048, 8192)]
    if op == table.GATED_RMS_NORM:
        return [(8192, 32, 128)]
    if op in (table.ROPE, table.QK_NORM):
        return [(4, 32, 4096, 128)]
    if op in (table.SWIGLU, table.GEGLU):
        return [(4096, 14336)]
    return [(32, 512, 64, 64)] if op == table.GROUP_NORM else [(32768, 2048), (16384, 4096)]


def shape_problem(op: OpSpec, shape: Shape) -> str | None:
    if op.is_fused_linear and len(shape) < 3:
        return f"{op.name} takes tokens x hidden size x vocabulary"
    if op.is_projection and len(shape) < 3:
        last = "inner size" if op in (GATED_MLP, table.MOE_MLP) else "width"
        return f"{op.name} takes tokens x hidden size x {last}"
    if op in (table.ROPE, table.QK_NORM, table.ATTENTION) and len(shape) != 4:
        return f"{op.name} takes batch x heads x tokens x head size"
    if op.is_delta_rule and len(shape) != 4:
        return f"{op.name} takes batch x tokens x key heads x head size"
    if op == table.CAUSAL_CONV1D and len(shape) != 3:
        return f"{op.name} takes batch x tokens x channels"
    if op == table.GROUP_NORM and len(shape) < 2:
        return f"{op.name} takes batch x channels x positions"
    return None


def typical_case(
    op: OpSpec, shape: Shape, dtype: torch.dtype = torch.bfloat16, options: Options | None = None
) -> Case:
    """`shape` is the first input's. For an op with matmuls it has the first matmul's width added."""
    case = Case(op, shape, NATIVE, dtype, dict(options or {}))
    if op in table.LOSSES:  # No bias, no entropy, no masked rows, and a constant target.
        outputs = op.outputs if case.options.get("return_entropy") or not op.options else op.outputs[:1]
        plain = dataclasses.replace(op, options={}, outputs=outputs)
        absent = {name: None for name in _OPTIONAL if name in op.inputs(shape, {})}
        case = dataclasses.replace(case, op=plain, dtypes=absent, frozen=("target",) * (op.name == "kl_div"))
    elif op.is_projection and "rank" in case.options:  # As PEFT has them.
        biases = {name: None for name in op.parameters if name.endswith("bias")}
        weights = tuple(name for name in op.parameters if name.endswith("weight"))
        case = dataclasses.replace(
            case, dtypes=dict.fromkeys(op.masters, torch.float32) | biases, frozen=weights
        )
    elif op.is_projection:
        case = dataclasses.replace(case, dtypes=without_adapters(op))
    elif op in (table.ROPE, table.QK_NORM):  # As Hugging Face passes them.
        tables = dict.fromkeys(op.tables, (1, *op.inputs(shape, case.options)["cos"][1:]))
        views = _TOKEN_MAJOR if case.options.get("unsqueeze_dim", 1) == 1 else {}
        case = dataclasses.replace(case, views=views, mirrored=True, shapes=tables)
    elif op.is_attention:
        case = dataclasses.replace(case, views=dict.fromkeys([*case.rows, "dy"], "token-major"))
    elif op.is_delta_rule:
        case = dataclasses.replace(case, dtypes={"log_decay": torch.float32})
    elif op == table.GROUP_NORM:
        case = dataclasses.replace(case, options={"num_groups": math.gcd(shape[1], 32), **case.options})
    if op.has_matmuls:
        case = dataclasses.replace(case, shape=(*shape[:-2], shape[-1]), hidden=shape[-2])
    return case


def variants(case: Case) -> Iterator[Case]:
    """A typical case, and the calls beside it that need other kernels."""
    op = case.op
    masters = dict.fromkeys(op.masters, torch.float32) | dict(case.dtypes)
    bare = dict(case.dtypes) | dict.fromkeys(_optional_parameters(op))
    choices: list[list[Options]] = [
        [{"frozen": case.frozen + each} for each in ((), op.parameters, (*case.rows, *op.parameters))],
        [{"dtypes": each} for each in (case.dtypes, {}, masters, bare)],
    ]
    if op in (table.RMS_NORM, table.FUSED_ADD_RMS_NORM, table.QK_NORM):
        choices.append([{}, {"options": {"casting_mode": "llama", **case.options}}])
    if op.name.endswith("cross_entropy"):
        choices.append([{"options": {"reduction": each, **case.options}} for each in ("mean", "sum", "none")])
    if op == table.FUSED_ADD_RMS_NORM:
        choices.append([{}, {"unused": ("s",)}])
    if op in (table.ROPE, table.QK_NORM):
        choices += [[{}, {"views": {}}], [{}, {"shapes": {}}]]
    if op in (table.GATED_DELTA_RULE, table.CAUSAL_CONV1D):
        batch, tokens, *rest = case.shape
        lengths = {"lengths": (tokens,) * batch, **case.options}
        choices.append([{}, {"shape": (1, batch * tokens, *rest), "options": lengths}])
    for changes in itertools.product(*choices):
        yield dataclasses.replace(case, **{name: value for each in changes for name, value in each.items()})


def _optional_parameters(op: OpSpec) -> tuple[str, ...]:
    if op == table.CAUSAL_CONV1D:
        return ("bias",)
    return () if op.has_matmuls or op == table.GATED_RMS_NORM else op.parameters
