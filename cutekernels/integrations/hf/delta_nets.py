"""Proves that a layer is a Gated DeltaNet, by running its code on a twin that has numbers of our choice."""

import contextlib
import dataclasses
import functools
import inspect
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Conv1d, Linear, Module, Parameter

from cutekernels._compat import own_parameters, submodules
from cutekernels.integrations.decoder.batches import Batch
from cutekernels.integrations.hf import adapters, bindings
from cutekernels.integrations.hf.looks import SCALARS
from cutekernels.integrations.hf.masks import Mask
from cutekernels.integrations.hf.torch_paths import TorchPaths
from cutekernels.integrations.probes.delta_nets import DeltaNetStyle, Parts, styles_of
from cutekernels.integrations.probes.trials import Proof, are_close, numbers, proved
from cutekernels.integrations.probes.twins import twin_of
from cutekernels.integrations.rewrite import UnsafeError, changed_since
from cutekernels.integrations.rewrite.guards import Guards
from cutekernels.integrations.rewrite.hooks import is_hooked
from cutekernels.integrations.rewrite.source import remembered
from cutekernels.integrations.rewrite.subclasses import change_of, is_of_class, stock_class

PART = "linear_attention"
CACHED = "the pass has a cache. Pass use_cache=False, or set it in the model's config"
_MASK, _BOUNDARIES, _PLACE = "attention_mask", "cu_seq_lens_q", "layer_idx"
_CACHES = "cache", "cache_params", "past_key_values"
_UNKNOWN = "it is not a Gated DeltaNet layer in any of the styles that this release knows"
_WIDTH = 8  # Of the twin's input.
# By the size of their values. In the smallest each epsilon matters, and that one is longer than a chunk.
_SHAPES = {1.0: (2, 7), 1e-4: (1, 67), 30.0: (3, 1)}


class LayerCall(NamedTuple):
    hidden: Tensor
    mask: Any
    cu_seqlens: Tensor | None  # At which the stock rule starts afresh. Its convolution runs across them.


@dataclasses.dataclass(frozen=True, eq=False)
class DeltaNet(Proof):
    noun = "layer"

    style: DeltaNetStyle
    kinds: tuple[type[Module], type[Module]]  # Of its convolution and its norm.
    parameters: tuple[str, ...]  # Of its forward.
    unserved: frozenset[str]  # The keywords that its code may look at, and ours does not.
    # What it does with packed samples' boundaries: "ignores", "keeps" them on a GPU, or something "else".
    boundaries: str

    def problem_of(self, module: Any) -> str | None:
        """Our ops do the work of its convolution and its norm, which are then not called."""
        children, parts = submodules(module), self.style.parts
        named = zip(("convolution", "norm"), (parts.convolution, parts.norm), self.kinds, strict=True)
        for noun, name, kind in named:
            if (child := children.get(name)) is None or not is_of_class(child, kind):
                return f"its {noun} was wrapped or replaced after cutekernels.patch"
            if is_hooked(child):
                return f"its {noun} has a hook"
        if any(children.get(name) is None for name in (*parts.inputs, parts.output)):
            return "one of its projections is no longer a module"
        return (changed := self.guards.changed(module)) and changed_since(f"its {changed}")

    def obstacle_in(self, module: Module) -> str | None:
        """Its problem after `patch`, when a Hub kernel on its norm will have given way."""
        has_kernel = bindings.hub_kernel_of(submodules(module)[self.style.parts.norm]) is not None
        return None if has_kernel else self.problem_of(module)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False)) | kwargs

    def read_call(self, module: Module, given: dict[str, Any]) -> LayerCall | str:
        """From its `named` arguments; or why our ops cannot serve them."""
        for name, value in given.items():
            if value is not None and name in self.unserved:
                return CACHED if name in _CACHES else f"its linear attention is given {name}"
        hidden, cu_seqlens = given.get(self.parameters[0]), given.get(_BOUNDARIES)
        if not (isinstance(hidden, Tensor) and hidden.ndim == 3):
            return "its input is not [batch, tokens, channels]"
        if cu_seqlens is None or (self.boundaries == "ignores" and not bindings.has_hub_functions(module)):
            return LayerCall(hidden, given.get(_MASK), None)
        if self.boundaries == "keeps" and hidden.is_cuda:
            return LayerCall(hidden, given.get(_MASK), cu_seqlens)
        return f"its linear attention is given {_BOUNDARIES}"

    def with_inputs(self, given: dict[str, Any], hidden: Tensor, mask: Tensor | None) -> dict[str, Any]:
        return given | {self.parameters[0]: hidden, _MASK: mask}

    def stand_in(self, twin: Module, /, *args: Any, **kwargs: Any) -> Tensor:
        """A forward for `Stack`'s twin, without what our ops do along a row."""
        if isinstance(call := self.read_call(twin, self.named(args, kwargs)), str):
            raise UnsafeError(call)
        if not (isinstance(call.mask, Mask) and call.mask.is_recurrent):
            raise UnsafeError("its linear attention is not given transformers' recurrent mask")
        children, style = submodules(twin), self.style
        sums = [children[name](call.hidden).sum(-1, keepdim=True) for name in style.parts.inputs]
        return children[style.parts.output](sum(sums, call.hidden.new_empty(style.heads * style.value_size)))

    def keeps_zeros(self, module: Module) -> bool:
        """Whether padding, which it sets to zero, reaches the rule as zeros. Then none enters the state."""
        children, parts = submodules(module), self.style.parts
        inputs = [children[name] for name in parts.inputs]
        if any(adapters.problem_of(each, True) or not _projects(each) for each in inputs):
            return False
        inner = (each for child in (*inputs, children[parts.convolution]) for each in child.modules())
        return all(own_parameters(each).get("bias") is None for each in inner)


def may_be_delta_net(module: Module) -> bool:
    """Whether to try the proof."""
    return bool(submodules(module)) and _names_the_rule(type(module))


@remembered
def _names_the_rule(kind: type[Module]) -> bool:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    return code is not None and any("gated_delta_rule" in name for name in code.co_names)


def patched_net(module: Module) -> DeltaNet | None:
    """The proof by which a layer now runs on our ops."""
    proof = getattr(change_of(module), "proof", None)
    return proof if isinstance(proof, DeltaNet) and not proof.problem_of(module) else None


def check_padding(decoder: Module, batch: Batch) -> None:
    """Raises UnsafeError if leaving it out would change the state in a Gated DeltaNet layer."""
    if not batch.has_state:
        return
    if batch.has_weights:
        raise UnsafeError("its linear attention multiplies by the mask, which is not all zeros and ones")
    if batch.has_holes:
        raise UnsafeError("its linear attention counts the padding within a row")
    for module in decoder.modules() if batch.has_left_padding else ():
        if (proof := patched_net(module)) and not proof.keeps_zeros(module):
            raise UnsafeError("its linear attention may take in the left padding, as through a bias")


def prove_delta_net(module: Module) -> DeltaNet:
    children = dict(module.named_children())
    widths = {name: adapters.base_of(each).out_features for name, each in children.items() if _projects(each)}
    others = sorted(children.keys() - widths.keys(), key=lambda name: not isinstance(children[name], Conv1d))
    kinds = tuple(stock_class(children[name]) for name in others)
    if len(others) != 2 or kinds[0] is not Conv1d or any(children[others[1]].children()):
        raise UnsafeError("its children are not linear layers, one plain convolution and one plain norm")
    shapes = [getattr(each, "shape", None) for each in own_parameters(module).values()]
    shapes += [
        getattr(each, "shape", None) for name in others for each in own_parameters(children[name]).values()
    ]
    return proved(module, _prove, stock_class(module), (*widths.items(),), (*others,), kinds, (*shapes,))


def _projects(module: Module) -> bool:
    return isinstance(adapters.base_of(module), Linear)


def _prove(
    module: Module,
    guards: Guards,
    stock: type[Module],
    widths: tuple[tuple[str, int], ...],
    others: tuple[str, str],
    kinds: tuple[type[Module], type[Module]],
    shapes: object,
) -> DeltaNet:
    """`others` names its convolution and its norm. The `shapes` only tell modules apart."""
    twin = _Twin(module, guards, dict(widths), *others)
    _, *parameters = inspect.signature(twin.layer.forward.__func__).parameters
    cu_seqlens = torch.tensor([0, 3, 7])
    try:
        trials = [twin.run(scale * numbers(*shape, _WIDTH)) for scale, shape in _SHAPES.items()]
        trials.append(twin.run(numbers(2, 5, _WIDTH), torch.tensor([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0]])))
        trials.append(twin.run(numbers(1, 7, _WIDTH), **{_BOUNDARIES: cu_seqlens}))
        style = next(each for each in twin.styles() if all(twin.fits(each, *trial) for trial in trials))
    except Exception:  # Code that we do not know can raise anything.
        raise UnsafeError(_UNKNOWN) from None
    readers = [
        (call.package, name)
        for call in twin.paths.calls
        for name, value in call.keywords.items()
        if value is cu_seqlens
    ]
    boundaries = "keeps" if readers == [("fla", "cu_seqlens")] else "else" if readers else "ignores"
    unserved = frozenset(twin.paths.keywords.union(_CACHES) - {parameters[0], _MASK, _BOUNDARIES})
    return DeltaNet("gated_delta_rule", stock, guards, style, kinds, (*parameters,), unserved, boundaries)


class _Twin:
    """It has the layer's own sizes, but for those of its input and its output."""

    def __init__(
        self, module: Module, guards: Guards, widths: dict[str, int], convolution: str, norm: str
    ) -> None:
        self.paths, self._guards, self._others = TorchPaths(guards), guards, (convolution, norm)
        self.layer: Any = twin_of(module, lambda each: None, self._others)
        self._widths, self._called, self._sizes = widths, list[str](), dict[int, None]()
        for seed, (name, each) in enumerate([*self.layer.named_parameters()]):
            holder, _, own = name.rpartition(".")
            setattr(self.layer.get_submodule(holder), own, Parameter(numbers(*each.shape, seed=seed), False))
        self._bind(self.layer)
        self._bind(getattr(self.layer, norm))
        for path in ((), (convolution,), (norm,)):
            self._note_settings(path)
        vars(self.layer).update({name: functools.partial(self._project, name) for name in widths})
        vars(self.layer)[_PLACE] = object()  # It is for the cache, and must make no other difference.

    def run(self, x: Tensor, mask: Tensor | None = None, **keywords: object) -> tuple[Tensor, object]:
        """What its projections should be given, and its result."""
        self._called.clear()
        result = self.layer.forward(x.clone(), **{_MASK: mask}, **keywords)
        if sorted(self._called) != sorted(self._widths):
            raise UnsafeError(_UNKNOWN)
        return x if mask is None else x * mask[..., None], result

    def styles(self) -> list[DeltaNetStyle]:
        """After a run, which shows the order of its projections."""
        parts = Parts((*self._called[:-1],), *self._others, self._called[-1])
        return [*styles_of(self.layer, parts, [*own_parameters(self.layer)], self._sizes)]

    def fits(self, style: DeltaNetStyle, x: Tensor, result: object) -> bool:
        with contextlib.suppress(RuntimeError):  # Its sizes do not fit.
            y = style.formula(self.layer, [self._product(name, x) for name in style.parts.inputs])
            return are_close(result, self._product(style.parts.output, y), 1e-3)
        return False

    def _project(self, name: str, x: Tensor) -> Tensor:
        self._called.append(name)
        return self._product(name, x)

    def _product(self, name: str, x: Tensor) -> Tensor:
        """Only the output projection has a wide input."""
        width = self._widths[name] if x.shape[-1] == _WIDTH else _WIDTH
        return x @ numbers(x.shape[-1], width, seed=[*self._widths].index(name)) / x.shape[-1] ** 0.5

    def _bind(self, twin: Module) -> None:
        """Give it copies of its forward, and of the methods that those name."""
        kind, names = type(twin), {"forward"}
        while names:
            for name in names:
                method = self.paths.copy_of(self._guards.read_attribute(kind, name))
                vars(twin)[name] = types.MethodType(method, twin)
            own = (name for name in self.paths.names - vars(twin).keys() if not hasattr(Module, name))
            names = {name for name in own if inspect.isfunction(getattr(kind, name, None))}

    def _note_settings(self, path: tuple[str, ...]) -> None:
        """Those of one module that the code names, whether the instance or its class holds them."""
        holder = functools.reduce(getattr, path, self.layer)
        if type(holder).__getattr__ is not Module.__getattr__:
            raise UnsafeError("it computes its attributes")
        inherited = {name for name in dir(type(holder)) if not hasattr(Module, name)}
        for name in sorted(self.paths.names & (inherited | vars(holder).keys()) - {_PLACE}):
            if (
                inspect.ismethod(value := inspect.getattr_static(holder, name))
                and value.__self__ is self.layer
            ):
                self._guards.note_method(name, getattr(type(self.layer), name))
                continue
            values = value if type(value) is tuple else (value,)
            if name == "training" or not {*map(type, values)} <= SCALARS:
                raise UnsafeError(f"it reads {name}, which our ops do not take")
            self._guards.note_setting((*path, name), value)
            self._sizes |= {value: None} if type(value) is int and value > 0 else {}
            for table in self.paths.tables if type(value) is str else ():
                self._guards.read_global(table, value)
