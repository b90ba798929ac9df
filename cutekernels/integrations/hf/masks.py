"""transformers' causal masks and those of its recurrent layers, described in place of being built."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import sys
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from cutekernels._compat import empty_wrapper, no_torch_function, tree_leaves, tree_map_only
from cutekernels.dispatch.counts import lose_fusion
from cutekernels.integrations.probes.trials import proved
from cutekernels.integrations.rewrite import Function, UnsafeError
from cutekernels.integrations.rewrite.guards import Guards, home_of

_UTILS = "transformers.masking_utils"
DENSE = ("sdpa", "eager")  # The implementations of attention that take a mask of queries by keys.
_CACHES = ("cache", "past_key_values")
_RECURRENT = "create_recurrent_attention_mask"
_DESCRIBED = {"config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx", *_CACHES}
_OTHER = "its masks are not the causal ones that this release knows"


@dataclasses.dataclass(eq=False)
class Mask:
    """A token sees the real tokens of its sample, up to itself."""

    create: Function
    arguments: dict[str, Any]
    window: int | None  # In columns, with the padding among them.
    is_recurrent: bool = False  # Then it is `real` itself, and a token sees all of its row up to itself.
    route: Any = None  # What attention does with it, once the loop over the layers has begun.

    @property
    def embeddings(self) -> Tensor:
        return self.arguments["inputs_embeds"]

    @property
    def real(self) -> Tensor | None:
        return self.arguments.get("attention_mask")

    @property
    def restarts(self) -> Tensor | None:
        """Positions at which each jump begins a sample."""
        return self.arguments.get("position_ids") if self.real is None else None

    @property
    def implementation(self) -> str:
        return self.arguments["config"]._attn_implementation

    def equals(self, dense: Any) -> Tensor:
        """Whether a mask of booleans, or one that is added to the scores, hides just what this one does."""
        columns = torch.arange(dense.shape[-1], device=dense.device)
        seen = columns[:, None] >= columns
        if self.window:
            seen &= columns[:, None] - self.window < columns
        if self.real is not None:
            seen = seen & (self.real.to(dense.device) != 0)[:, None, None]
        elif self.restarts is not None:
            samples = F.pad((self.restarts.to(dense.device).diff() != 1).cumsum(1), (1, 0))
            seen = seen & (samples[:, None, :, None] == samples[:, None, None])
        if dense.is_floating_point():
            return torch.where(seen, dense == 0, dense <= torch.finfo(dense.dtype).min).all()
        return (dense == seen).all()

    @functools.cached_property
    def stock(self) -> Tensor | None:
        return self.create(**self.arguments)  # type: ignore[return-value]


class LazyMask(Tensor):
    """What the model's code gets for a Mask. Any use but attention's builds the stock one."""

    __torch_function__ = no_torch_function
    mask: Mask
    _built: Tensor | None = None
    _described_to: set[object]

    def __new__(cls, mask: Mask) -> Self:
        (batch, length, _), is_eager = mask.embeddings.shape, mask.implementation == "eager"
        is_dense = mask.implementation in DENSE and not mask.is_recurrent
        shape = (batch, 1, length, length) if is_dense else (batch, length)
        dtype = mask.embeddings.dtype if is_eager and is_dense else torch.bool
        dtype = mask.real.dtype if mask.is_recurrent and mask.real is not None else dtype
        lazy = empty_wrapper(cls, shape, dtype, mask.embeddings.device)
        lazy.mask, lazy._described_to = mask, set()
        return lazy

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.built, (args, kwargs or {}))
        return op(*args, **kwargs)

    def built(self) -> Tensor:
        if self._built is None:
            self._built = self.mask.stock
        if self._built is None:  # The implementation would have known that nothing is hidden but the future.
            ones = torch.ones(self.shape, dtype=torch.bool, device=self.device)
            self._built = ones.tril() if ones.ndim == 4 else ones
        return self._built

    def given_to(self, module: object) -> Mask | Tensor:
        """Once built, it may be edited or saved. A module that is recomputed gets what it had before."""
        if self._built is None or module in self._described_to:
            self._described_to.add(module)
            return self.mask
        lose_fusion("attention", "something else has read its mask", warns=False)
        return self._built


def masks_in(variables: object) -> list[Mask]:
    return list({each.mask: None for each in tree_leaves(variables) if isinstance(each, LazyMask)})


def has_causal_masks(variables: object) -> bool:
    return not all(each.is_recurrent for each in masks_in(variables))


def as_stock(value: object) -> object:
    """What the stock code would have in its place."""
    return value.mask.stock if isinstance(value, LazyMask) else value


def recurrent_as_stock(value: object) -> object:
    """Only in the packed row does a recurrent layer need more than the stock mask."""
    return as_stock(value) if isinstance(value, LazyMask) and value.mask.is_recurrent else value


def is_creator(function: object) -> bool:
    return _name_in_utils(function).endswith("causal_mask")


def is_recurrent_creator(function: object) -> bool:
    return _name_in_utils(function) == _RECURRENT


def _name_in_utils(function: object) -> str:
    inner = inspect.unwrap(function) if inspect.isfunction(function) else None
    return inner.__name__ if inner is not None and home_of(inner) == _UTILS else ""


def is_cache(value: object) -> bool:
    return isinstance(value, sys.modules["transformers.cache_utils"].Cache)


def describing(create: Function) -> Function:
    """In place of one of transformers' functions that make masks, in a pass that was given no cache."""
    return functools.partial(_describe, create)


def _describe(create: Function, /, *args: object, **kwargs: Any) -> object:
    given = {name: value for name, value in kwargs.items() if value is not None}
    config, caches = given.get("config"), given.keys() & _CACHES
    tensors = map(given.get, ("inputs_embeds", "attention_mask", "position_ids"))
    is_known = not args and given.keys() <= _DESCRIBED and all(is_cache(given[name]) for name in caches)
    if is_known and is_plain(config, *tensors):
        with contextlib.suppress(UnsafeError):
            is_recurrent = is_recurrent_creator(create)
            has_window = proved(None, _prove_recurrent if is_recurrent else _prove, create)
            window = window_of(config) if has_window else None
            if window or not has_window:
                # A cache is still empty, and only keeps transformers from looking at the positions.
                unused = dict.fromkeys((*caches, "position_ids") if caches else ())
                return LazyMask(Mask(create, kwargs | unused, window, is_recurrent))
    return create(*args, **kwargs)


def window_of(config: object) -> int | None:
    size = getattr(config, "sliding_window", None)
    return size if type(size) is int and size > 0 else None


def is_plain(config: Any, inputs_embeds: Any, attention_mask: Any, position_ids: Any) -> bool:
    implementation = str(getattr(config, "_attn_implementation", None))
    if not (implementation in DENSE or "flash" in implementation) or not getattr(config, "is_causal", True):
        return False
    if type(inputs_embeds) is not Tensor or inputs_embeds.ndim != 3 or not inputs_embeds.numel():
        return False
    batch, length, _ = inputs_embeds.shape
    if attention_mask is not None:
        return type(attention_mask) is Tensor and attention_mask.shape == (batch, length)
    is_table = type(position_ids) is Tensor and not position_ids.is_floating_point()
    return position_ids is None or (is_table and position_ids.shape in ((1, length), (batch, length)))


def read_choice(guards: Guards, table: Any, name: str) -> object:
    """The function that one of transformers' tables of implementations has under this name."""
    guards.read_global(table._local_mapping, name)
    guards.read_global(table._global_mapping, name)
    return table.get(name)


def _prove(module: None, guards: Guards, create: Any) -> bool:
    """Whether its masks have a window."""
    makers = sys.modules[_UTILS].ALL_MASK_ATTENTION_FUNCTIONS
    for name in DENSE:
        if guards.read_library(read_choice(guards, makers, name), "transformers") is None:
            raise UnsafeError(_OTHER)
    if guards.read_library(inspect.unwrap(create), "transformers") is not None:
        for window in (None, 3):
            if _agrees(create, window):
                return window is not None
    raise UnsafeError(_OTHER)


def _prove_recurrent(module: None, guards: Guards, create: Any) -> bool:
    """That its mask is the one that it is given, or None if that hides nothing. It has no window."""
    real, given = (
        torch.tensor([[0, 1, 1], [1, 1, 0]]),
        {"config": None, "inputs_embeds": torch.zeros(2, 3, 1)},
    )
    if guards.read_library(inspect.unwrap(create), "transformers") is not None:
        with contextlib.suppress(Exception):  # Code that we do not know can raise anything.
            if create(**given, attention_mask=None) is None and real.equal(
                create(**given, attention_mask=real)
            ):
                return False
    raise UnsafeError(_OTHER)


def _agrees(create: Function, window: int | None) -> bool:
    """On padding at the ends and in the middle, on positions that restart or skip, and with a cache."""
    real = torch.tensor([[0, 1, 1, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1, 0]])
    positions = torch.tensor([[4, 5, 0, 1, 2, 3, 4], [0, 1, 2, 3, 7, 8, 8]])
    empty = sys.modules["transformers.cache_utils"].DynamicCache()
    keyword = next(name for name in _CACHES if name in inspect.signature(inspect.unwrap(create)).parameters)
    embeddings = torch.zeros(2, 7, 1)
    for name, mask, ids, cache in itertools.product(DENSE, (None, real), (None, positions), (None, empty)):
        config = SimpleNamespace(_attn_implementation=name, sliding_window=3, attention_chunk_size=3)
        given = {"config": config, "inputs_embeds": embeddings, "attention_mask": mask, "position_ids": ids}
        wanted = Mask(create, given | {"position_ids": ids if cache is None else None}, window)
        try:
            found: Any = create(**given, **{keyword: cache})
            if not wanted.equals(torch.ones(7, 7, dtype=torch.bool).tril() if found is None else found):
                return False
        except Exception:  # Code that we do not know can raise anything.
            return False
    return True
