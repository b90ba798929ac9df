"""The fused loss in a language model whose forward pass stays as it is.

While that pass runs with labels, the head returns LazyLogits. The model's `loss_function` finds them unread,
and has the head compute the loss. Whatever else the pass does with them computes them, and so stays right.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from cutekernels._compat import is_replica
from cutekernels.core.losses import as_divisor
from cutekernels.integrations import probes
from cutekernels.integrations.classes import Change, UnsafeError, require_original
from cutekernels.integrations.forwards import layers
from cutekernels.integrations.head import adopt, may_defer
from cutekernels.integrations.lazy import unread_projection
from cutekernels.ops.cross_entropy import cross_entropy
from cutekernels.ops.linear_loss import fused_linear_cross_entropy

# The model's attribute for the `logits`, `chunk_size` and `skip_ignored` of `patch`. Pickles hold it.
OPTIONS = "_cutekernels_loss"


def check_model(model: Module, stock: Any) -> None:
    if not _is_stock_loss(loss := stock.loss_function.fget(model)):
        raise UnsafeError("it has a loss_function of its own")
    probes.probe_loss(loss)


def install(model: Any, options: dict[str, Any]) -> None:
    """For a model that has its patched class. A forward on the instance, such as TRL's, is chained."""
    vars(model)[OPTIONS] = options
    adopt(model.lm_head)
    if "forward" in vars(model):
        vars(model)["forward"] = _linked(model, model.forward)


def uninstall(model: Any) -> None:
    """A link of ours that others have wrapped since then stays, and does nothing without the options."""
    if vars(model).pop(OPTIONS, None) is None:
        return
    outer: Any = vars(model).get("forward")
    if _is_link(outer):
        is_method = isinstance(outer, types.MethodType)
        vars(model)["forward"] = types.MethodType(outer.__wrapped__, model) if is_method else outer.args[1]


def _linked(model: Any, inner: Any) -> Any:
    if getattr(inner, "__self__", None) is model:  # Accelerate can only unwrap a method.
        return types.MethodType(_around(inner.__func__), model)
    return functools.update_wrapper(functools.partial(_run, model, inner), inner)


def _chain(model: Any, forward: Any) -> Any:
    """A wrapper that was made before `patch`, and is only now bound again, would go round the patch."""
    wrapped = list(layers(forward))
    goes_round = inspect.unwrap(type(model).forward) in wrapped and not any(map(_is_link, wrapped))
    return _linked(model, forward) if goes_round else forward


def _is_link(forward: Any) -> bool:
    return (
        getattr(forward, "func", None) is _run or getattr(forward, "__code__", None) is _around(_run).__code__
    )


def _around(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)  # Trainers and `generate` read the signature.
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        return _run(self, functools.partial(function, self), *args, **kwargs)

    return forward


def _run(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    options = getattr(model, OPTIONS, None)
    if options is None:
        return forward(*args, **kwargs)
    place = model._cutekernels_labels_place
    if (args[place] if place < len(args) else kwargs.get("labels")) is None:
        return forward(*args, **kwargs)
    never, head = options["logits"] == "never", model.lm_head
    trains = options["logits"] == "lazy" and model.training and torch.is_grad_enabled()
    # DataParallel gathers the outputs of its replicas, and takes only tensors.
    if (never or (trains and not is_replica(model))) and may_defer(head):
        deferred, head._cutekernels_defers = head._cutekernels_defers, True
        try:
            outputs = forward(*args, **kwargs)
        finally:
            head._cutekernels_defers = deferred
    else:
        outputs = forward(*args, **kwargs)
    return _without_logits(outputs) if never else outputs


def _without_logits(outputs: Any) -> Any:
    if isinstance(outputs, dict):
        kept = {name: value for name, value in outputs.items() if name != "logits"}
        return type(outputs)(**kept) if "logits" in outputs else outputs
    if isinstance(outputs, tuple) and len(outputs) > 1 and hasattr(outputs[1], "shape"):
        return outputs[0], *outputs[2:]
    return outputs


def _is_stock_loss(loss: Any) -> bool:
    place = getattr(loss, "__module__", None), getattr(loss, "__name__", None)
    return place == ("transformers.loss.loss_utils", "ForCausalLMLoss")


def _loss(
    options: dict[str, Any],
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    name, target = "shift_labels", shift_labels
    if target is None:
        name, target = "labels", F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if target.numel() != logits.shape[:-1].numel():
        raise ValueError(
            f"{name} must have one entry for each row of the logits, {tuple(logits.shape[:-1])}; "
            f"got shape {tuple(target.shape)}"
        )
    reduction = "mean" if num_items_in_batch is None else "sum"
    target = target.to(logits.device).reshape(logits.shape[:-1])
    keywords: dict[str, Any] = {"target": target, "ignore_index": ignore_index, "reduction": reduction}
    if (unread := unread_projection(logits)) is None:
        return _divided(cross_entropy(logits, **keywords), num_items_in_batch)
    projection, keywords["softcap"] = unread
    keywords |= {"chunk_size": options["chunk_size"], "skip_ignored": options["skip_ignored"]}

    def criterion(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        loss = fused_linear_cross_entropy(hidden, weight, bias=bias, **keywords)
        return _divided(loss, num_items_in_batch)

    return projection.fuse(criterion)


def _divided(loss: Tensor, count: Any) -> Tensor:
    if count is None:
        return loss
    return loss / as_divisor(count.to(loss.device) if isinstance(count, Tensor) else count)


def _model_attributes(stock: Any) -> dict[str, Any]:
    stock_loss = stock.loss_function.fget

    def loss_function(model: Module) -> Any:
        loss = stock_loss(model)
        options = getattr(model, OPTIONS, None)
        return functools.partial(_loss, options) if options is not None and _is_stock_loss(loss) else loss

    def set_output_embeddings(model: Module, new_embeddings: Module) -> None:
        stock.set_output_embeddings(model, new_embeddings)  # As when the vocabulary is resized.
        adopt(new_embeddings)

    return {
        "forward": _around(stock.forward),
        "loss_function": property(loss_function, stock.loss_function.fset),
        "set_output_embeddings": set_output_embeddings,
        "_cutekernels_labels_place": list(inspect.signature(stock.forward).parameters).index("labels") - 1,
    }


MODEL = Change(
    "language_model",
    "loss",
    "fused_linear_cross_entropy",
    _model_attributes,
    lambda stock: require_original(stock, "transformers"),
    _chain,
)
