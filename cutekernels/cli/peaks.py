"""Estimates a training step's peak under each policy for `memory`, from a pass on meta tensors."""

import collections
import re
from typing import Any, NamedTuple

import torch
from rich.table import Table
from torch import Tensor

import cutekernels as ck
from cutekernels._compat import is_in_backward
from cutekernels.core import tiles
from cutekernels.dispatch.caller import caller
from cutekernels.dispatch.tables import table
from cutekernels.integrations.memory.policy import AUTO, GIB, LEAST, SMALL_CHUNK, STOCK, size_of
from cutekernels.ops.linear_loss.cross_entropy import USUAL_CHUNK_SIZE

# What a backward pass holds beside a layer's activations: for the MLP, a multiple of its own; and for the
# rest, a multiple of the layer's input or of those activations, whichever is larger.
_FOR_MLP, _FOR_ATTENTION, _FOR_THE_REST = 1.5, 5, 0.2
_HELD_INPUTS = 3  # The embeddings, a gradient, and the input that is on its way.
_MEANINGS = {
    AUTO: "nothing is recomputed; on a smaller card it takes less",
    STOCK: "every layer is recomputed",
    LEAST: "the MLP and the head are tiled, and inputs offloaded",
}


class _Saved(NamedTuple):
    """In bytes, for the backward pass."""

    total: int
    layer: int  # The largest.


def estimate(model: Any, batch: dict[str, Any]) -> dict[str, float]:
    """In GiB, with AdamW, bf16 autocast and gradients that accumulate. It patches the model."""
    ck.patch(model, memory=STOCK)
    config, tokens = model.config.get_text_config(), batch["input_ids"].numel()
    trained = sum(size_of(each) for each in model.parameters() if each.requires_grad)
    state = sum(map(size_of, model.parameters())) + 3 * trained
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    hidden = tokens * embeddings.shape[1] * embeddings.itemsize
    whole, tiled = _saved_by(model, batch, is_tiled=False), _saved_by(model, batch, is_tiled=True)
    mlp, rest = whole.layer - tiled.layer, max(_FOR_ATTENTION * hidden, _FOR_THE_REST * tiled.layer)
    tile = mlp * min(tiles.fewest_tokens([embeddings], embeddings.shape[1]) / tokens, 1)

    def for_head(chunk_size: int) -> int:
        """A trained head also has a new gradient, and any fp32 one a copy in 16 bits."""
        copies = size_of(head) * head.requires_grad + 2 * head.numel() * (head.itemsize == 4)
        return 2 * min(chunk_size, tokens) * head.shape[0] + copies + _HELD_INPUTS * hidden

    backward = max(_FOR_MLP * mlp, rest)
    matrices = (each for each in model.parameters() if each.ndim > 1 and each is not head)
    casts = sum(2 * each.numel() for each in matrices if each is not embeddings) * (head.itemsize == 4)
    in_layers = {
        AUTO: whole.total + casts + max(backward, for_head(USUAL_CHUNK_SIZE)),
        STOCK: config.num_hidden_layers * hidden + max(whole.layer + backward, for_head(USUAL_CHUNK_SIZE)),
        LEAST: _HELD_INPUTS * hidden
        + max(tiled.layer + max((1 + _FOR_MLP) * tile, rest), for_head(SMALL_CHUNK)),
    }
    last = size_of(embeddings) * embeddings.requires_grad * (1 + (head is embeddings))  # Their new gradients.
    return {policy: (state + max(size, last)) / GIB for policy, size in in_layers.items()}


def table_of(peaks: dict[str, float]) -> Table:
    rows = ((policy, f"{peak:.1f}", _MEANINGS[policy]) for policy, peak in peaks.items())
    return table(("memory", "peak GiB", "estimated with AdamW and gradient checkpointing"), rows)


def _saved_by(model: Any, batch: dict[str, Any], is_tiled: bool) -> _Saved:
    storages: dict[torch.UntypedStorage, str] = {}  # With the layer that saved each first.

    def note(tensor: Tensor) -> Tensor:
        if not is_in_backward() and (layer := re.match(r".*?\.\d+\b", caller.get() or "")):
            storages.setdefault(tensor.untyped_storage(), layer[0])
        return tensor

    def note_weights(*_: object) -> None:
        storages.update({each.untyped_storage(): "" for each in model.parameters()})

    with (
        model.get_input_embeddings().register_forward_pre_hook(note_weights),
        torch.autocast("cpu", torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
        tiles.wanted(is_tiled),
        ck.use_backend("torch"),
    ):
        ck.explain(model, **batch)
    layers = collections.Counter[str]()
    for storage, layer in storages.items():
        layers[layer] += storage.nbytes() * bool(layer)
    return _Saved(layers.total(), max(layers.values(), default=0))
