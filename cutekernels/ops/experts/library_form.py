"""The experts on PyTorch's grouped product, with row kernels between. docs/experts.md explains the steps."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels.core.composite import Kernel, Pass
from cutekernels.core.tensors import flat
from cutekernels.engines.blas import ALIGNMENT, as_factor, multiply
from cutekernels.engines.blas.grouped import is_transposed, multiply_groups
from cutekernels.ops.experts import operands
from cutekernels.ops.experts.operands import Options
from cutekernels.ops.experts.order import Order

GATHER, COMBINE, ACTIVATE, DIFFERENTIATE = (
    Kernel(__package__, each)
    for each in (operands.GATHER, operands.COMBINE, operands.ACTIVATE, operands.DIFFERENTIATE)
)


def forward(run: Pass, options: Options, t: Any) -> None:
    steps = _Steps(run, options, Order.of(t), t.pre.dtype)
    steps.project("gate_up", steps.gather(t.x), t.gate_up.mT, t.pre)
    steps.combine(steps.project("down", steps.activate(t.pre, t.gate_up_bias), t.down.mT), t.y, t.down_bias)


def backward(run: Pass, options: Options, t: Any) -> None:
    steps = _Steps(run, options, Order.of(t), t.pre.dtype)
    if (dpre := _through_down(steps, t)) is None:
        return
    if t.dx is not None:
        steps.combine(steps.project("input_grad", dpre, t.gate_up), t.dx)
    if t.dgate_up is not None:
        steps.sum_products("weight_grad", dpre, steps.gather(t.x), t.dgate_up)
    if t.dgate_up_bias is not None:
        steps.sum_rows(dpre, 1.0, t.dgate_up_bias)


def _through_down(steps: "_Steps", t: Any) -> Tensor | None:
    """Fill the gradients of the down projection and the routing weights. Returns that of `pre`, if needed."""
    dy, dpre, order = steps.gather(t.dy), None, steps.order
    if any(each is not None for each in (t.dx, t.dgate_up, t.dgate_up_bias, t.dtop_k_weights)):
        activation = None if t.ddown is None else steps.new_rows(t.down.shape[2])
        dpre, dweights = steps.differentiate(
            t.pre, t.gate_up_bias, steps.project("input_grad", dy, t.down), activation
        )
        if t.dtop_k_weights is not None:
            if t.down_bias is not None:
                dweights += steps.times_biases(t.dy, t.down_bias)
            flat(t.dtop_k_weights).copy_(dweights[order.rows])
    else:
        activation = None if t.ddown is None else steps.activate(t.pre, t.gate_up_bias)
    if activation is not None:
        steps.sum_products("weight_grad", dy, activation, t.ddown)
    if t.ddown_bias is not None:
        steps.sum_rows(dy, order.weights, t.ddown_bias)
    return dpre


class _Steps(NamedTuple):
    run: Pass
    options: Options
    order: Order
    dtype: torch.dtype  # Of the products.

    def new_rows(self, width: int) -> Tensor:
        return self.order.tokens.new_empty((len(self.order.tokens), width), dtype=self.dtype)

    def gather(self, x: Tensor) -> Tensor:
        rows = self.new_rows(x.shape[-1])
        self.run.task("gather").run(GATHER, None, x=flat(x), tokens=self.order.tokens, y=rows)
        return rows

    def combine(self, rows: Tensor, y: Tensor, bias: Tensor | None = None) -> None:
        order, biases = self.order, {}
        if bias is not None:
            slots = {"experts": order.experts[order.rows], "weights": order.weights[order.rows]}
            biases = {"bias": as_factor(bias, self.dtype), **slots}
        self.run.task("combine").run(COMBINE, order.options, x=rows, rows=order.rows, **biases, y=flat(y))

    def project(self, task: str, rows: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
        """Each row times its expert's matrix."""
        out = self.new_rows(matrices.shape[2]) if out is None else out
        if is_transposed(matrices):
            matrices = as_factor(matrices.mT, self.dtype).mT
        else:
            matrices = as_factor(matrices, self.dtype)
        multiply_groups(self.run.task(task), rows, matrices, self.order.ends, out)
        return out

    def activate(self, pre: Tensor, bias: Tensor | None) -> Tensor:
        self._run_activation(ACTIVATE, pre, bias, y=(y := self.new_rows(pre.shape[1] // 2)))
        return y

    def differentiate(
        self, pre: Tensor, bias: Tensor | None, dy: Tensor, y: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The gradients of `pre` and of the rows' weights. It fills `y` with the activation again."""
        dpre, dweights = torch.empty_like(pre), torch.empty_like(self.order.weights)
        dgate, dup = self._halves(dpre)
        self._run_activation(DIFFERENTIATE, pre, bias, dy=dy, dgate=dgate, dup=dup, y=y, dweights=dweights)
        return dpre, dweights

    def sum_products(self, task: str, left: Tensor, right: Tensor, total: Tensor) -> None:
        """For each expert, `left.T @ right` over its rows."""
        ends = self.order.ends
        multiply_groups(self.run.task(task), left.T, right, ends, total)
        if not self.options.pads_idle:  # The call was traced without gradients, and its graph is now trained.
            total.masked_fill_((ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None], 0.0)

    def sum_rows(self, rows: Tensor, factors: Tensor | float, total: Tensor) -> None:
        """For each expert, the sum of its rows times their factors: a product with the fewest columns."""
        thin, sums = self.new_rows(ALIGNMENT), rows.new_empty((len(total), ALIGNMENT, rows.shape[1]))
        thin.T[:] = factors
        self.sum_products("bias_grad", thin, rows, sums)
        total.copy_(sums[:, 0])

    def times_biases(self, dy: Tensor, biases: Tensor) -> Tensor:
        """For each row, its token's `dy` times its expert's bias."""
        order, dy = self.order, as_factor(flat(dy), self.dtype)
        products = order.weights.new_zeros((len(dy) + 1, len(biases)))  # A blank row finds the last.
        multiply(self.run.task("input_grad"), dy, as_factor(biases, self.dtype).T, products[:-1])
        return products[order.tokens, order.experts]

    def _run_activation(self, kernel: Kernel, pre: Tensor, bias: Tensor | None, **others: Any) -> None:
        (gate, up), order, activation = self._halves(pre), self.order, self.options.activation
        if bias is not None:
            halves = (bias[:, 0::2], bias[:, 1::2]) if self.options.interleaved else bias.chunk(2, -1)
            gate_bias, up_bias = torch.stack(halves).to(self.dtype).contiguous()
            others |= {"gate_bias": gate_bias, "up_bias": up_bias, "experts": order.experts}
        self.run.task(activation.task).run(
            kernel, activation, gate=gate, up=up, tokens=order.tokens, weights=order.weights, **others
        )

    def _halves(self, both: Tensor) -> tuple[Any, ...]:
        """The kernels move alternating 16-bit values as int32 pairs. Wider ones go through a copy."""
        if not self.options.interleaved:
            return both.chunk(2, -1)
        return (both.view(torch.int32), None) if both.itemsize == 2 else (both[:, 0::2], both[:, 1::2])
