"""The tensors and options that the ops on queries and keys pass to their backends.

Each op is one kernel over the heads of one tensor, used once for `q` and once for `k`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from cutekernels.core.operands import COLUMN_SUM, PARAMETER, READ, TABLE, WRITE, Operands, operands
from cutekernels.core.sequence import Invocation, KernelSequence, invoke


class RopeOptions(NamedTuple):
    unsqueeze_dim: int
    interleaved: bool


class QkNormOptions(NamedTuple):
    eps: float
    offset: float
    round_first: bool
    unsqueeze_dim: int


ROPE_FORWARD = operands("rope_forward", q=READ, k=READ, cos=TABLE, sin=TABLE, q_y=WRITE, k_y=WRITE)
ROPE_BACKWARD = operands("rope_backward", q_dy=READ, k_dy=READ, cos=TABLE, sin=TABLE, q_dx=WRITE, k_dx=WRITE)
QK_NORM_FORWARD = operands(
    "qk_norm_forward",
    q=READ,
    k=READ,
    q_weight=PARAMETER,
    k_weight=PARAMETER,
    cos=TABLE,
    sin=TABLE,
    q_y=WRITE,
    k_y=WRITE,
)
QK_NORM_BACKWARD = operands(
    "qk_norm_backward",
    q=READ,
    k=READ,
    q_weight=PARAMETER,
    k_weight=PARAMETER,
    cos=TABLE,
    sin=TABLE,
    q_dy=READ,
    k_dy=READ,
    q_dx=WRITE,
    k_dx=WRITE,
    q_dweight=COLUMN_SUM,
    k_dweight=COLUMN_SUM,
)

# The kernels' operands. For q, `x` is `q`, the tables are the op's, and any other is `q_` and its name.
ROTATE = operands(x=READ, cos=TABLE, sin=TABLE, y=WRITE)
ROTATE_BACK = operands(dy=READ, cos=TABLE, sin=TABLE, dx=WRITE)
NORM_HEADS = operands(x=READ, weight=PARAMETER, cos=TABLE, sin=TABLE, y=WRITE)
NORM_HEADS_BACK = operands(
    x=READ, weight=PARAMETER, cos=TABLE, sin=TABLE, dy=READ, dx=WRITE, dweight=COLUMN_SUM
)


def for_q_and_k(kernel: Any, both: Operands, *, one_launch: bool = False) -> KernelSequence:
    """Rows are visited as `[B, S, H]`, so that neighbouring ones share a row of the tables."""

    def script(options: Any, *tensors: Any) -> Iterator[Invocation]:
        given = dict(zip(both.roles, tensors, strict=True))
        for side in "qk":
            own: dict[str, Any] = {
                name: given.get(side if name == "x" else f"{side}_{name}") for name in kernel.operands.roles
            }
            if all(own[name] is None for name in kernel.operands.outputs):
                continue
            if given["cos"] is not None:
                own |= {name: _by_token(own[name], options) for name in kernel.operands.named(READ, WRITE)}
                tokens = next(iter(own.values())).shape[:-1]
                own |= {name: given[name].unsqueeze(-2).expand(*tokens, -1) for name in ("cos", "sin")}
            yield invoke(kernel, options._replace(unsqueeze_dim=2), **own)

    return KernelSequence(script, both, side_by_side=one_launch)


def _by_token(heads: Tensor | None, options: Any) -> Any:
    return heads if heads is None else heads.transpose(options.unsqueeze_dim, 2)
