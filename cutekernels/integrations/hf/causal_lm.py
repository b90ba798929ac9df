"""The fused loss in a language model whose forward pass stays as it is.

While that pass runs with labels, the head returns a stand-in for its logits. The model's `loss_function`
finds them unread, and fuses the loss. Whatever else the pass does with them computes them, and stays right.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from cutekernels._compat import is_replica, is_under_fsdp, tree_leaves, tree_map_only
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.decoder.readers import announcing
from cutekernels.integrations.hf import cold_start, lora_heads, losses, trl
from cutekernels.integrations.hf.adapters import BY_CHOICE, base_of, copies_of, is_lora
from cutekernels.integrations.hf.bindings import apply_change, undo_change
from cutekernels.integrations.hf.checkpointing import with_second_try
from cutekernels.integrations.hf.labels import labels_in, labels_place, reading_of
from cutekernels.integrations.lm_head import head as heads
from cutekernels.integrations.lm_head.labelled import counting
from cutekernels.integrations.lm_head.loss import LossOptions
from cutekernels.integrations.lm_head.traced import TracedLogits
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.hooks import layers
from cutekernels.integrations.rewrite.subclasses import (
    Change,
    Promise,
    as_caller,
    change_of,
    name_of,
    set_name,
)

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FUSED = "fused_linear_cross_entropy"
# The model's attribute for its LossOptions. Pickles hold it.
OPTIONS = "_cutekernels_loss"


class _Thread(threading.local):
    is_lazy_in_any_mode = False


_this_thread = _Thread()


@dataclasses.dataclass(frozen=True, eq=False)
class LanguageModel(Change):
    names = ("language_model",)

    head: tuple[str, ...] = ("lm_head",)  # Its qualified name within the model.
    loss: losses.StockLoss | None = None
    labels_place: int | None = None  # Among the forward pass's positional arguments.

    @property
    def fused(self) -> tuple[str, ...]:
        """The children whose adapters it fuses."""
        return self.head[:1] if self.promises[0].op == FUSED else ()

    @classmethod
    def revived(cls, module: Module, stock: type[PreTrainedModel], name: str) -> Change:
        loss = None  # One that was set since `patch` keeps running.
        with contextlib.suppress(UnsafeError):
            loss = losses.prove_loss(stock.loss_function.fget(module))
        options = vars(module).get(OPTIONS, {})
        return _fitted(module, stock, loss, options.get("logits") != "always", options.get("lora", True))

    @classmethod
    def attributes(cls, stock: type[PreTrainedModel]) -> dict[str, object]:
        stock_loss = stock.loss_function.fget

        @functools.wraps(stock.forward)  # Trainers and `generate` read the signature.
        def forward(model: Module, *args: object, **kwargs: object) -> object:
            return run(model, functools.partial(stock.forward, model), *args, **kwargs)

        def loss_function(model: PreTrainedModel) -> object:
            loss, change = stock_loss(model), model._cutekernels_change
            if change.loss is None or loss is not change.loss.function or change.loss.guards.changed():
                return loss
            return losses.in_place_of(change.loss, model._cutekernels_loss, change.watch)

        def set_loss_function(model: Module, loss: object) -> None:
            stock.loss_function.fset(model, losses.without_ours(loss))

        def set_output_embeddings(model: Module, new_embeddings: Module) -> None:
            stock.set_output_embeddings(model, new_embeddings)  # As when the vocabulary is resized.
            _adopt_head(model)

        return {
            "forward": forward,
            "loss_function": property(loss_function, set_loss_function),
            "set_output_embeddings": set_output_embeddings,
        }

    def is_hidden_by(self, forward: Function) -> bool:
        return False  # `chain` puts any forward in line.

    def chain(self, module: Module, forward: Function) -> Function:
        """TRL's forward goes round the patch, and so does any other that does not lead to ours."""
        outside = []
        for function in layers(forward):
            if _is_link(function):
                break
            outside.append(function)
        goes_round = inspect.unwrap(type(module).forward) in outside or any(map(trl.is_trls, outside))
        return _linked(module, forward) if goes_round else forward


def may_be_language_model(module: Module, stock: type[PreTrainedModel]) -> bool:
    """Whether it is one of transformers' models, and has a head."""
    return isinstance(getattr(stock, "loss_function", None), property) and _find_head(module) is not None


def prove_language_model(
    model: Module, stock: type[PreTrainedModel], fuses: bool, lora: bool
) -> LanguageModel:
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in stock.__mro__ if "forward" in vars(kind))
    names = (each.__code__.co_names for each in forwards if inspect.isfunction(each))
    # The first forward that does not only pass the call on to another.
    if "loss_function" not in next((n for n in names if "loss_function" in n or "forward" not in n), ()):
        raise UnsafeError("its forward does not call loss_function")
    return _fitted(model, stock, losses.prove_loss(stock.loss_function.fget(model)), fuses, lora)


def head_problem(head: Module, lora: bool) -> str | None:
    """Why the loss cannot be fused with this head, or with one of PEFT's copies of it."""
    if is_lora(head):
        return lora_heads.problem_of(head, lora)
    for linear in (linears := copies_of(head)):
        if problem := heads.head_problem(linear):
            return problem
    return heads.HOOKED if linears[0] is not head and heads.is_watched(head) else None


def head_of(model: PreTrainedModel, change: LanguageModel | None = None) -> Module:
    head = model
    for name in (change or model._cutekernels_change).head:
        head = getattr(head, name)
    return head


def trains_head(model: PreTrainedModel) -> bool:
    return bool(head_of(model).weight.requires_grad)


def install(model: PreTrainedModel, options: LossOptions) -> None:
    """For a model that has its patched class. A forward on the instance, such as TRL's, is chained."""
    vars(model)[OPTIONS] = dict(options)
    cold_start.forget(model)
    _adopt_head(model)
    if "forward" in vars(model):
        vars(model)["forward"] = _linked(model, model.forward)


def uninstall(model: PreTrainedModel) -> None:
    """A link of ours that others have wrapped since then stays, and does nothing without the options."""
    if vars(model).pop(OPTIONS, None) is None:
        return
    trl.restore_head(model)
    outer: Any = vars(model).get("forward")
    if _is_link(outer):
        is_method = isinstance(outer, types.MethodType)
        vars(model)["forward"] = types.MethodType(outer.__wrapped__, model) if is_method else outer.args[1]


@contextlib.contextmanager
def lazy_in_any_mode() -> Iterator[None]:
    """Fuse the loss as in training, also in `eval()` and under `no_grad`."""
    before, _this_thread.is_lazy_in_any_mode = _this_thread.is_lazy_in_any_mode, True
    try:
        yield
    finally:
        _this_thread.is_lazy_in_any_mode = before


def run(model: PreTrainedModel, forward: Function, /, *args: object, **kwargs: object) -> object:
    """A call of the model."""
    if (options := getattr(model, OPTIONS, None)) is None:
        return forward(*args, **kwargs)
    if not torch.compiler.is_compiling() and cold_start.is_due(model):
        cold_start.prepare(model, run, args, kwargs)
    return with_second_try(functools.partial(_run, model, options, forward, args, kwargs), args, kwargs)


def _run(
    model: PreTrainedModel, options: Any, forward: Function, args: tuple[object, ...], kwargs: dict[str, Any]
) -> object:
    place = model._cutekernels_change.labels_place
    reading = reading_of(place, args, kwargs)
    if kwargs.get(trl.KEYWORD):
        head, call = copies_of(head_of(model))[0], functools.partial(trl.ahead, model, forward, args, kwargs)
        return trl.run_with_head(head, options, functools.partial(announcing, reading, call))
    call = functools.partial(announcing, reading, functools.partial(forward, *args, **kwargs))
    if (labels := labels_in(place, args, kwargs)) is None:
        return call()
    call = functools.partial(counting, call, labels, kwargs.get("shift_labels"))
    outputs = as_caller(model, _run_with_labels, model, options, call)
    return _without_logits(outputs) if options["logits"] == "never" else outputs


def _run_with_labels(model: PreTrainedModel, options: LossOptions, call: Callable[[], object]) -> object:
    logits = options["logits"]
    trains = _this_thread.is_lazy_in_any_mode or (model.training and torch.is_grad_enabled())
    # DataParallel gathers the outputs of its replicas, and would compute their logits.
    if not (logits == "never" or (logits == "lazy" and trains and not is_replica(model))):
        return call()
    linears, outer = copies_of(head := head_of(model)), heads.this_thread.deferral
    if outer is not None and outer.heads[0] is linears[0]:  # A forward on the instance has led here.
        return call()
    deferral, problem = heads.Deferral(linears), head_problem(head, options.get("lora", True))
    if problem is None and not _is_adopted(linears) and not torch.compiler.is_compiling():
        _adopt_head(model)  # PEFT has put a layer around it, or has taken one away.
    if problem is None and not _is_adopted(linears):
        problem = "the head was replaced after cutekernels.patch"
    elif problem is None and not losses.is_ours(model.loss_function):
        problem = "the model has a loss of its own"
    outputs = call() if problem else heads.deferring(deferral, call)
    if not deferral.is_fused:
        reason = f"it builds the full logits, because {problem or deferral.problem}"
        reason = reason if problem or deferral.head is not None else "the model does not call its head"
        reason = deferral.problem if deferral.problem in BY_CHOICE else reason  # `verify` knows these.
        as_caller(model if problem else linears[0], lose_fusion, FUSED, reason)
    return _with_tensors(outputs) if is_under_fsdp(head) else outputs


def _with_tensors(outputs: object) -> object:
    """FSDP's backward pass starts from hooks on the outputs, which a compiled model's stand-in lacks."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_with_tensors)(outputs)
    has_traced = any(isinstance(each, TracedLogits) for each in tree_leaves(outputs))
    return tree_map_only(TracedLogits, TracedLogits.tensor, outputs) if has_traced else outputs


def _without_logits(outputs: object) -> object:
    if isinstance(outputs, dict):
        kept = {name: value for name, value in outputs.items() if name != "logits"}
        return type(outputs)(**kept) if "logits" in outputs else outputs
    if isinstance(outputs, tuple) and len(outputs) > 1 and hasattr(outputs[1], "shape"):
        return outputs[0], *outputs[2:]
    return outputs


def _fitted(
    model: Module, stock: type[PreTrainedModel], loss: losses.StockLoss | None, fuses: bool, lora: bool
) -> LanguageModel:
    if (head := _find_head(model)) is None:
        raise UnsafeError("it has no head")
    is_fused = fuses and head_problem(model.get_submodule(head), lora) is None
    promise = Promise("loss", FUSED if is_fused else "cross_entropy")
    return LanguageModel("language_model", (promise,), tuple(head.split(".")), loss, labels_place(stock))


def _find_head(model: PreTrainedModel) -> str | None:
    """The qualified name of the layer that gives the logits."""
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        head = None
    head = dict(model.named_children()).get("lm_head") if head is None else head
    return next((name for name, module in model.named_modules() if module is head), None)


def _adopt_head(model: PreTrainedModel) -> None:
    """Its hooks may go away, so they are judged on each call."""
    own = name_of(model)
    name = None if own is None else ".".join(filter(None, (own, *model._cutekernels_change.head)))
    for head in copies_of(head_of(model)):
        if is_lora(head) and heads.is_linear(base_of(head)):
            undo_change(base_of(head))
            apply_change(head, lora_heads.LoraHead("lora_head"))
            set_name(head, name)
        elif heads.is_linear(head):
            apply_change(head, heads.Head("head"))
            set_name(head, name)


def _is_adopted(linears: list[Module]) -> bool:
    has_patched_base = is_lora(linears[0]) and change_of(base_of(linears[0])) is not None
    return not has_patched_base and all(isinstance(change_of(each), heads.Head) for each in linears)


def _linked(model: PreTrainedModel, inner: Any) -> Function:
    if getattr(inner, "__self__", None) is model:  # Accelerate can only unwrap a method.
        return types.MethodType(_around(inner.__func__), model)
    return functools.update_wrapper(functools.partial(run, model, inner), inner)


def _is_link(forward: object) -> bool:
    file = getattr(getattr(forward, "__code__", None), "co_filename", None)
    return getattr(forward, "func", None) is run or file == run.__code__.co_filename


def _around(function: Function) -> Function:
    @functools.wraps(function)
    def forward(self: Module, *args: object, **kwargs: object) -> object:
        return run(self, functools.partial(function, self), *args, **kwargs)

    return forward
