"""The one place where a call finds its backend."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cutekernels.dispatch import backends
from cutekernels.dispatch.arch import Arch, arch_of
from cutekernels.dispatch.choice import CUBLAS, CUTEDSL, TORCH, Request
from cutekernels.dispatch.counts import Counter, counter_for
from cutekernels.dispatch.explain import rehearsal
from cutekernels.dispatch.records import Call, Fallback, Product, listeners
from cutekernels.dispatch.signal import announce
from cutekernels.dispatch.signature import Implementation, Launcher, Refusal, Signature, TensorSpec


class _Planning:
    arch: Arch | None = None  # In tests, CuTe calls are planned for this in place of their GPU's.


planning = _Planning()


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """The way that every call with one request and one signature goes."""

    request: Request
    options: Any
    call: Call
    counter: Counter
    launch: Launcher

    def run(self, tensors: Sequence[Any]) -> None:
        """Signal any fallback, fill the outputs and record the call."""
        if self.call.fallbacks:
            announce(self.call, self.request.strict)
        self.launch(*tensors)
        self.counter.calls += 1
        for calls in listeners.lists:
            calls.append(self.call)


@dataclasses.dataclass(frozen=True, slots=True)
class _RehearsedRoute(Route):
    def run(self, tensors: Sequence[Any]) -> None:
        self.launch(self.call)


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One pass of one op, and its backends."""

    op: str
    phase: str
    inputs: Sequence[str]  # The first is never absent.
    outputs: Sequence[str]
    implementations: Mapping[str, str]  # Backend -> "module:name", imported on first use.

    def route(self, request: Request, options: Any, tensors: Sequence[Any]) -> Route:
        """`tensors` holds the inputs and then the outputs, with None for absent ones."""
        named = zip((*self.inputs, *self.outputs), tensors, strict=True)
        specs = {name: TensorSpec.of(tensor) for name, tensor in named if tensor is not None}
        if tensors[0].is_meta and (dry := rehearsal.get()):
            call = self._resolve(request, Signature(specs, options, dry.device, self.op), dry.arch)
            return _RehearsedRoute(request, options, call, Counter(), dry.calls.append)
        signature = Signature(specs, options, tensors[0].device, self.op)
        call = self._resolve(request, signature, arch_of(signature.device))
        if call.fallbacks:
            announce(call, request.strict)  # Ahead of the build, so that a strict refusal compiles nothing.
        launch = self._implementation(call.backend).build(call.plan, signature)
        return Route(request, options, call, counter_for(call), launch)

    def _implementation(self, backend: str) -> Implementation:
        return pkgutil.resolve_name(self.implementations[backend])

    def _resolve(self, request: Request, signature: Signature, arch: Arch | None) -> Call:
        """Go down the chain until a backend accepts. The last, `torch`, accepts everything."""
        fallbacks = []
        for backend in request.chain:
            refusal = backends.refusal(backend, signature, arch)
            planned = (planning.arch or arch) if backend == CUTEDSL else arch
            plan = refusal or self._implementation(backend).plan(signature, planned)
            if not isinstance(plan, Refusal):
                break
            fallbacks.append(Fallback(backend, *plan))
        inputs = [spec for name, spec in signature.tensors.items() if name in self.inputs]
        return Call(
            op=self.op,
            phase=self.phase,
            requested=request.backend,
            backend=backend,
            fallbacks=tuple(fallbacks),
            shapes=tuple(spec.shape for spec in inputs),
            dtypes=tuple(spec.dtype for spec in inputs),
            arch=str(arch) if arch else None,
            plan=plan,
            planned_for=None if planned == arch else str(planned),
        )


@dataclasses.dataclass(frozen=True, eq=False)
class ProductStage:
    """A matrix product inside a fused op. It is recorded apart, so that no kernel is credited with it."""

    op: str
    phase: str
    multiply: Callable[..., None]  # Takes the plan, the architecture, the two factors and any other tensors.

    def route(self, request: Request, plan: Product, tensors: Sequence[Any]) -> Route:
        factors, dry = tensors[:2], rehearsal.get() if tensors[0].is_meta else None
        arch = dry.arch if dry else arch_of(tensors[0].device)
        call = Call(
            op=self.op,
            phase=self.phase,
            requested=request.backend,
            backend=CUBLAS if arch else TORCH,
            fallbacks=(),
            shapes=tuple(tuple(factor.shape) for factor in factors),
            dtypes=tuple(factor.dtype for factor in factors),
            arch=str(arch) if arch else None,
            plan=plan,
        )
        if dry:
            return _RehearsedRoute(request, plan, call, Counter(), dry.calls.append)
        return Route(request, plan, call, counter_for(call), functools.partial(self.multiply, plan, arch))
