"""Recognises masks that a model has built before it calls its decoder. That takes a sync of its own."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from cutekernels._compat import tree_leaves
from cutekernels.integrations.decoder.loops import replaced
from cutekernels.integrations.decoder.readers import Reading
from cutekernels.integrations.hf.masks import DENSE, LazyMask, Mask, has_causal_masks, is_plain, window_of


def with_masks_recognised(config: Any, variables: dict[str, Any], reading: Reading) -> dict[str, Any]:
    """A loop's dense masks become lazy, if they all follow from what the model was given."""
    hidden: Any = variables.get("hidden_states")
    given = {"inputs_embeds": hidden, "attention_mask": reading.real, "position_ids": reading.positions}
    is_settled = has_causal_masks(variables) or reading.generates or not reading.is_known
    if is_settled or not is_plain(config, **given):
        return variables
    shape = len(hidden), 1, hidden.shape[1], hidden.shape[1]
    dense = {
        id(each): each for each in tree_leaves(variables) if type(each) is Tensor and each.shape == shape
    }
    if config._attn_implementation not in DENSE:
        return variables
    hides = config._attn_implementation == "sdpa"  # Eager attention would add booleans to the scores.
    if not dense or any(t.requires_grad or not (t.is_floating_point() or hides) for t in dense.values()):
        return variables
    given["config"], windows = config, dict.fromkeys((None, window_of(config)))
    rows = [[Mask(functools.partial(_kept, t), given, window) for window in windows] for t in dense.values()]
    fits = torch.stack([mask.equals(mask.stock) for row in rows for mask in row]).view(len(rows), -1)
    answers = [[True]] * len(rows) if fits.is_meta else fits.tolist()
    found = [next(itertools.compress(*each), None) for each in zip(rows, answers, strict=True)]
    lazy = {key: LazyMask(mask) for key, mask in zip(dense, found, strict=True) if mask and all(found)}
    return replaced(variables, lambda value: lazy.get(id(value), value))


def _kept(dense: Tensor, **unused: object) -> Tensor:
    return dense
