"""The Kullback-Leibler divergence."""

from typing import Any, NamedTuple

from torch import Tensor

from cutekernels.core.checks import check_beside, check_choice, check_flag, check_rows
from cutekernels.core.composite import CompositeOp, Kernel, Names, Pass
from cutekernels.core.losses import add_up, per_row
from cutekernels.core.tensors import Tensors, empty_like, working_dtype
from cutekernels.ops.divergence.operands import FAMILY, KL_BACKWARD, KL_SUMS, KL_TERMS, KlOptions


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "batchmean", log_target: bool = False
) -> Tensor:
    """`target * (log(target) - input)` in fp32, where `input` holds log-probabilities.

    A target of zero probability gives zero loss and gradients.

    Args:
        reduction: "sum"; "batchmean" divides that by `len(input)`, and "mean" by its number of elements;
            "none" returns every term.
        log_target: Whether `target` holds log-probabilities too.
    """
    return _KL_DIV((input, target), (reduction, log_target))[0]


class _Options(NamedTuple):
    reduction: str
    log_target: bool

    def for_kernel(self, x: Tensor) -> KlOptions:
        divisor = {"batchmean": len(x), "mean": x.numel()}.get(self.reduction, 1)
        return KlOptions(self.log_target, 1 / max(divisor, 1))


class _KlDiv(CompositeOp):
    options_type = _Options
    forward_operands = Names(("x", "target"), ("loss",))
    backward_operands = Names(("x", "target", "upstream"), ("dx", "dtarget"))
    fills_gradients = True

    def check(self, inputs: Tensors, settings: tuple[Any, ...]) -> _Options:
        (x, target), (reduction, log_target) = inputs, settings
        check_rows("input", x)
        check_beside("target", target, x, x.shape)
        check_choice("reduction", reduction, ("batchmean", "mean", "sum", "none"))
        return _Options(reduction, check_flag("log_target", log_target))

    def allocate(self, inputs: Tensors, options: _Options) -> Tensors:
        x, dtype = inputs[0], working_dtype(*inputs)
        return (empty_like(x, dtype) if options.reduction == "none" else x.new_empty((), dtype=dtype),)

    def forward(self, run: Pass, options: _Options, t: Any) -> None:
        if options.reduction == "none":
            return run.run(Kernel(FAMILY, KL_TERMS), options.for_kernel(t.x), **vars(t), terms=t.loss)
        losses = per_row(t.x, dtype=t.loss.dtype)
        run.run(Kernel(FAMILY, KL_SUMS), options.for_kernel(t.x), x=t.x, target=t.target, loss=losses)
        add_up(losses, t.loss)

    def backward(self, run: Pass, options: _Options, t: Any) -> None:
        tensors = {
            "x": None if t.dtarget is None else t.x,
            "dterms" if t.upstream.ndim else "dloss": t.upstream,
        }
        run.run(Kernel(FAMILY, KL_BACKWARD), options.for_kernel(t.x), **vars(t) | tensors)


_KL_DIV = _KlDiv("kl_div", ("input", "target"))
