"""How a pass runs its kernels.

A pass is recorded once, on TensorSpecs, and each call replays its steps. A part of it that reads values or
loops over tokens is one such step (`each_call`), in which each kernel is recorded and replayed by itself.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, Protocol

import torch
from torch import Tensor

from cutekernels.core import casts
from cutekernels.core.operands import Operands
from cutekernels.dispatch.choice import Request
from cutekernels.dispatch.records import EPILOGUE, TUNED_AWAY
from cutekernels.dispatch.signature import Refusal, Signature
from cutekernels.dispatch.task import Task
from cutekernels.replay.programs import describe, replay
from cutekernels.replay.recording import Ending, Recording

_P = ParamSpec("_P")


class Offered(Protocol):
    """The plan of a GEMM that can run."""

    @property
    def off(self) -> str: ...
    @property
    def slower(self) -> bool: ...
    @property
    def width(self) -> int: ...


Offer = Offered | Refusal | None  # None where CuTe DSL would not run the call at all.


class Pass(NamedTuple):
    """One forward or backward pass. Its kernels are recorded under `op`."""

    op: str
    phase: str
    request: Request
    form: str | None  # For an op with matmuls.
    steps: Recording | None  # None inside `each_call`, where the tensors are real.
    why: str = ""  # It has the library form, where CuTe DSL was asked for and has an epilogue form.
    plan: Any = None  # Of the GEMM that was offered, in the epilogue form.
    accumulates: bool = False  # Whether it adds to the gradients of the op's `accumulable` inputs.

    def task(self, name: str) -> "Pass":
        """The same pass, whose kernels are recorded under this name within the op's."""
        return Pass(f"{self.op}.{name}", *self[1:])

    def launch(self, kernel: Operands[Tensor | None], options: object = None) -> None:
        """Run one of our kernels, or a library's, on the first backend that takes it."""
        if self.steps is None:
            self._replay(kernel, options, later=False)
        else:
            self._task(kernel, options).dispatch(self.request, self.steps)

    def ready(self, kernel: Operands[Tensor | None], options: object = None) -> Ending:
        """Inside `each_call`: raise any strict refusal now, and return the function that launches."""
        return self._replay(kernel, options, later=True)

    def do(self, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        """A step that is PyTorch's on every backend, and has no record."""
        assert self.steps is not None
        self.steps.add(function, *args, **kwargs)

    def copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous temporary, and the step that fills it."""
        self.do(Tensor.copy_, copy := tensor.new_empty(tensor.shape, dtype=dtype), tensor)
        return copy

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """The same for a copy that is only read, and so may be one that is kept."""
        assert self.steps is not None
        copy: Any = tensor.new_empty(tensor.shape, dtype=dtype)
        self.steps.make(copy, casts.cast, tensor, dtype)
        return copy

    def each_call(
        self, function: Callable[Concatenate["Pass", _P], None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """A step that runs `function` itself, on the real tensors."""
        self.do(functools.partial(function, self._replace(steps=None)), *args, **kwargs)

    def end_after_saving(self) -> None:
        """The steps that follow fill only results, and run once autograd has saved its tensors.

        A checkpoint stops recomputing when it has all the saved tensors, and so skips a layer's last matmul.
        """
        assert self.steps is not None
        self.steps.begin_ending()

    def offer(self, gemm: Operands[Tensor | None], options: object = None) -> Offer:
        """As `Task.offer`, for a GEMM of the epilogue form."""
        return self._task(gemm, options).offer(self.request)

    def in_form(self, offer: Offer, insists: bool = False) -> "Pass":
        """The same pass in the epilogue form, if that is on offer, and is the faster or is insisted on."""
        if offer is None:
            return self
        if isinstance(offer, Refusal):
            return self._replace(why=offer.detail)
        if offer.off:
            return self._replace(why=offer.off)
        if offer.slower and not insists:
            return self._replace(why=TUNED_AWAY)
        return self._replace(form=EPILOGUE, plan=offer)

    def _task(self, kernel: Operands[Any], options: object) -> Task:
        signature = Signature(kernel, options, torch.device("meta"), self.op, self.phase)
        signature = signature._replace(device=signature.first.device)
        return Task(signature, kernel.implementations, kernel.shown, self.form)

    def _replay(self, kernel: Operands[Tensor | None], options: object, later: bool) -> Any:
        tensors, kind = tuple(vars(kernel).values()), type(kernel)
        call = describe(tensors, self[:4], kind, options, later, any_class=True)
        return replay(call, tensors, self._record, (kind, options, later))[1]

    def _record(self, steps: Recording, kind: type[Operands[Any]], options: object, later: bool) -> None:
        if later:
            steps.begin_ending()
        self._replace(steps=steps).launch(kind(**dict(zip(kind.roles, steps.tensors, strict=True))), options)
