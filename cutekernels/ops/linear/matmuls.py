"""The matmuls of projections that share an input.

Each output and the input's gradient is a sum of matmuls, which accumulate where the sum lies. The adapters'
terms come first: a thin matmul is as slow as memory, and so should only write, while a main one hides its
reading. The exception is a main matmul with a bias.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cutekernels.core.operands import ABSENT
from cutekernels.core.passes import Pass
from cutekernels.core.tensors import working_dtype
from cutekernels.engines.blas import multiply, operand
from cutekernels.ops.linear.adapters import AdapterMatmuls
from cutekernels.ops.linear.arguments import Projection
from cutekernels.ops.linear.thin import adapters_for


def as_matrix(run: Pass, tensor: Tensor) -> Tensor:
    """With one leading dimension, as an operand. An absent tensor stays so."""
    if tensor is None:
        return ABSENT
    return operand(run, tensor, tensor.dtype).view((math.prod(tensor.shape[:-1]), tensor.shape[-1]))


class Matmuls:
    """For one pass. All its tensors have one leading dimension."""

    def __init__(
        self,
        run: Pass,
        projections: Sequence[Projection[Tensor]],
        dtype: torch.dtype,
        kept: Iterator[Tensor],
        seeds: Tensor,
    ) -> None:
        """It takes from `kept` what `allocate_low` gave."""
        self._run, self._projections, self._dtype = run, projections, dtype
        self.adapters = adapters_for(run, projections, kept, seeds)

    def reduce(self, x: Any) -> None:
        """Fill what is kept for the backward pass."""
        self.adapters.reduce(x)

    def project(self, name: str, x: Any, outputs: Sequence[Tensor]) -> None:
        """After `reduce`. The main matmuls are recorded under `name`."""
        self._project(name, x, dict(enumerate(outputs)))

    def rebuild(self, outputs: Sequence[Tensor]) -> None:
        """Fill those outputs that follow from what was kept."""

    def operands(self, index: int) -> tuple[Tensor | None, ...]:
        """For a GEMM of ours, after `reduce`: a projection's weight and bias, and its adapters' one term."""
        weight, bias, *_ = self._projections[index]
        return self._operand(weight), self._operand(bias), *self.adapters.term(index)

    def gradient_operands(self) -> dict[str, Tensor | None]:
        """The same for `input_gradient`, after `receive`: of one projection, whose adapters drop nothing."""
        [doutput], [(weight, *_)] = self._doutputs, self._projections
        dlow, stack = self.adapters.gradient_term()
        return {"doutput": doutput, "weight": self._operand(weight).t(), "dlow": dlow, "stack": stack}

    def receive(self, doutputs: Any, wanted: Sequence[Projection[Tensor]], has_input_gradient: bool) -> None:
        """The outputs' gradients, with None for an unused output; and the gradients that are to be filled."""
        self._doutputs, self._wanted = doutputs, wanted
        self.adapters.receive(doutputs, wanted)

    def take_adapters(self) -> AdapterMatmuls:
        """After `receive`, for a caller that does the rest of their work."""
        taken, self.adapters = self.adapters, AdapterMatmuls(self._run)
        return taken

    def pass_back(self, x: Tensor, dx: Tensor) -> None:
        """After `receive`: all the gradients. Either tensor is absent if nothing needs it."""
        if dx is not None:
            self.input_gradient(dx, x)
        self.parameter_gradients(x)

    def input_gradient(self, dx: Tensor, x: Tensor | None = None, is_filled: bool = False) -> None:
        """Given the input, the adapters may form their own gradients in the same pass."""
        is_filled = self.adapters.input_gradient(dx, is_filled, x)
        for (weight, *_), doutput in zip(self._projections, self._doutputs, strict=True):
            if weight is not None and doutput is not None:
                multiply(self._run.task("input_grad"), doutput, self._operand(weight), dx, adds=is_filled)
                is_filled = True
        if not is_filled:
            self._run.do(Tensor.zero_, dx)

    def parameter_gradients(self, x: Any) -> None:
        """`x` is read only if one of its readers wants a gradient."""
        for (dweight, dbias, *_), doutput in zip(self._wanted, self._doutputs, strict=True):
            if dweight is not None:
                multiply(self._run.task("weight_grad"), doutput.t(), x, dweight, adds=self._run.accumulates)
            if dbias is not None:
                self._run.do(sum_rows, doutput, dbias)
        self.adapters.parameter_gradients(x)

    def _project(self, name: str, x: Any, outputs: Mapping[int, Tensor]) -> None:
        # cuBLAS adds a bias in another way than a sum, and a new adapter must change no bit.
        follow = [each.bias is not None or self._is_filled(at) for at, each in enumerate(self._projections)]
        self.adapters.expand({at: y for at, y in outputs.items() if not follow[at]}, adds=False)
        for at, y in outputs.items():
            weight, bias, branches, _ = self._projections[at]
            if weight is not None:
                adds, bias = bool(branches) and not follow[at], self._operand(bias)
                multiply(self._run.task(name), x, self._operand(weight).t(), y, bias=bias, adds=adds)
            elif bias is not None:
                self._run.do(Tensor.copy_, y, bias)
        self.adapters.expand({at: y for at, y in outputs.items() if follow[at]}, adds=True)

    def _operand(self, tensor: Tensor) -> Tensor:
        return ABSENT if tensor is None else operand(self._run, tensor, self._dtype)

    def _is_filled(self, index: int) -> bool:
        """Whether a projection's output already holds its main matmul."""
        return False


def sum_rows(rows: Tensor, total: Tensor) -> None:
    total.copy_(rows.sum(0, dtype=working_dtype(rows)))
