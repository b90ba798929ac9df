"""The fused loss in a language model whose forward pass stays as it is.

While that pass runs with labels, the head returns LazyLogits. The model's `loss_function` finds them unread,
and has the head compute the loss. Whatever else the pass does with them computes them, and so stays right.
"""

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import Module

from cutekernels._compat import is_replica
from cutekernels.integrations import trl
from cutekernels.integrations.classes import Change, Promise, UnsafeError, as_caller, name_of
from cutekernels.integrations.forwards import layers
from cutekernels.integrations.head import adopt, head_problem, linears_in, may_defer
from cutekernels.integrations.loss import causal_loss, check_loss, is_stock_loss

# The model's attribute for the `logits`, `chunk_size` and `skip_ignored` of `patch`. Pickles hold it.
OPTIONS = "_cutekernels_loss"
_LAZY_IN_ANY_MODE = "lazy in any mode"  # A further value for `logits`.


@dataclasses.dataclass(frozen=True)
class LanguageModel(Change):
    names = ("language_model",)

    head: str = "lm_head"  # Its qualified name within the model.

    @classmethod
    def revived(cls, module: Module, stock: Any, name: str) -> Change:
        return _fitted(module, vars(module).get(OPTIONS, {}).get("logits") != "always")

    def is_hidden(self, module: Module) -> bool:
        return False  # `chain` puts any forward in line.

    def attributes(self, stock: Any) -> dict[str, Any]:
        stock_loss = stock.loss_function.fget

        def loss_function(model: Module) -> Any:
            loss, options = stock_loss(model), getattr(model, OPTIONS, None)
            return functools.partial(_loss, options) if options is not None and is_stock_loss(loss) else loss

        def set_output_embeddings(model: Module, new_embeddings: Module) -> None:
            stock.set_output_embeddings(model, new_embeddings)  # As when the vocabulary is resized.
            _adopt_head(model)

        parameters = list(inspect.signature(stock.forward).parameters)[1:]
        return {
            "forward": _around(stock.forward),
            "loss_function": property(loss_function, stock.loss_function.fset),
            "set_output_embeddings": set_output_embeddings,
            "_cutekernels_labels_place": parameters.index("labels") if "labels" in parameters else None,
            "_cutekernels_head": tuple(self.head.split(".")),
        }

    def chain(self, module: Module, forward: Any) -> Any:
        """TRL's forward goes round the patch, and so does a wrapper that was made before `patch`."""
        outside = []
        for function in layers(forward):
            if _is_link(function):
                break
            outside.append(function)
        goes_round = inspect.unwrap(type(module).forward) in outside or any(map(trl.is_trls, outside))
        return _linked(module, forward) if goes_round else forward


def may_be_language_model(module: Module, stock: Any) -> bool:
    """Whether it is one of transformers' models, and has a head."""
    return isinstance(getattr(stock, "loss_function", None), property) and _find_head(module) is not None


def prove_language_model(model: Module, stock: Any, fuses: bool) -> LanguageModel:
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in stock.__mro__ if "forward" in vars(kind))
    if not any("loss_function" in each.__code__.co_names for each in forwards if inspect.isfunction(each)):
        raise UnsafeError("its forward does not call loss_function")
    check_loss(stock.loss_function.fget(model))
    return _fitted(model, fuses)


def _fitted(model: Module, fuses: bool) -> LanguageModel:
    if (head := _find_head(model)) is None:
        raise UnsafeError("it has no head")
    is_fused = fuses and head_problem(model.get_submodule(head)) is None
    promise = Promise("loss", "fused_linear_cross_entropy" if is_fused else "cross_entropy")
    return LanguageModel("language_model", (promise,), head)


def _find_head(model: Any) -> str | None:
    """The qualified name of the layer that gives the logits."""
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        head = None
    head = dict(model.named_children()).get("lm_head") if head is None else head
    return next((name for name, module in model.named_modules() if module is head), None)


def install(model: Any, options: dict[str, Any]) -> None:
    """For a model that has its patched class. A forward on the instance, such as TRL's, is chained."""
    vars(model)[OPTIONS] = dict(options)
    _adopt_head(model)
    if "forward" in vars(model):
        vars(model)["forward"] = _linked(model, model.forward)


def uninstall(model: Any) -> None:
    """A link of ours that others have wrapped since then stays, and does nothing without the options."""
    if vars(model).pop(OPTIONS, None) is None:
        return
    trl.restore_head(model)
    outer: Any = vars(model).get("forward")
    if _is_link(outer):
        is_method = isinstance(outer, types.MethodType)
        vars(model)["forward"] = types.MethodType(outer.__wrapped__, model) if is_method else outer.args[1]


@contextlib.contextmanager
def lazy_in_any_mode(model: Module) -> Iterator[None]:
    """Fuse the loss as in training, also in `eval()` and under `no_grad`."""
    every = (vars(module).get(OPTIONS, {}) for module in model.modules())
    lazy = [options for options in every if options.get("logits") == "lazy"]
    for options in lazy:
        options["logits"] = _LAZY_IN_ANY_MODE
    try:
        yield
    finally:
        for options in lazy:
            options["logits"] = "lazy"


def head_of(model: Any) -> Any:
    head = model
    for name in model._cutekernels_head:
        head = getattr(head, name)
    return head


def _adopt_head(model: Any) -> None:
    own = name_of(model)
    adopt(head_of(model), None if own is None else ".".join(filter(None, (own, *model._cutekernels_head))))


def _linked(model: Any, inner: Any) -> Any:
    if getattr(inner, "__self__", None) is model:  # Accelerate can only unwrap a method.
        return types.MethodType(_around(inner.__func__), model)
    return functools.update_wrapper(functools.partial(_run, model, inner), inner)


def _is_link(forward: Any) -> bool:
    return (
        getattr(forward, "func", None) is _run or getattr(forward, "__code__", None) is _around(_run).__code__
    )


def _around(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # Trainers and `generate` read the signature.
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return _run(self, functools.partial(function, self), *args, **kwargs)

    return forward


# Pickles may hold these two names.

_loss = causal_loss


def _run(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    options = getattr(model, OPTIONS, None)
    if options is None:
        return forward(*args, **kwargs)
    if kwargs.get("fused_lm_head"):
        return trl.run_with_head(head_of(model), options, functools.partial(forward, *args, **kwargs))
    place = model._cutekernels_labels_place
    if (args[place] if place is not None and place < len(args) else kwargs.get("labels")) is None:
        return forward(*args, **kwargs)
    outputs = as_caller(model, _run_with_labels, model, options["logits"], forward, args, kwargs)
    return _without_logits(outputs) if options["logits"] == "never" else outputs


def _run_with_labels(model: Any, logits: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    is_lazy = logits == _LAZY_IN_ANY_MODE or (logits == "lazy" and model.training and torch.is_grad_enabled())
    # DataParallel gathers the outputs of its replicas, and takes only tensors.
    if not ((logits == "never" or (is_lazy and not is_replica(model))) and may_defer(head_of(model))):
        return forward(*args, **kwargs)
    linears = linears_in(head_of(model))
    deferred = linears[0]._cutekernels_defers
    try:
        for linear in linears:
            linear._cutekernels_defers = True
        return forward(*args, **kwargs)
    finally:
        for linear in linears:
            linear._cutekernels_defers = deferred


def _without_logits(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        kept = {name: value for name, value in outputs.items() if name != "logits"}
        return type(outputs)(**kept) if "logits" in outputs else outputs
    if isinstance(outputs, tuple) and len(outputs) > 1 and hasattr(outputs[1], "shape"):
        return outputs[0], *outputs[2:]
    return outputs
