"""Follows tokens through code that runs on meta tensors, to prove that it treats each of them apart.

The number of tokens is a large prime, so any dimension that it divides holds tokens. Each storage remembers
the stride from one token to the next, which tells where a view has them. An operation is admitted only if it
is known to leave that dimension alone.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutekernels._compat import DispatchMode, schema_of, tree_leaves
from cutekernels.integrations.rewrite import UnsafeError

TOKENS = 1_000_003
FEW_TOKENS = 3

_UNIFORM = """empty empty_strided zeros ones full rand randn new_empty new_empty_strided new_zeros new_ones
    new_full"""
# Beside those that PyTorch tags as such.
_POINTWISE = """to_copy clone copy detach empty_like zeros_like ones_like full_like rand_like randn_like fill
    zero bernoulli uniform normal exponential native_dropout masked_fill where floor_divide gelu silu softplus
    hardtanh leaky_relu log_sigmoid_forward rsub repeat stack complex polar"""
_ALONG_DIM = """cat split split_with_sizes unbind sum mean amax amin max min argmax argmin any all prod var
    var_mean linalg_vector_norm logsumexp cumsum softmax log_softmax topk sort gather scatter scatter_add
    index_select flip roll glu"""
_POSITIONS = "it numbers the tokens of a row itself"

_Dims = Callable[[dict[str, Any], Tensor], Iterable[int]]  # Those of an input along which an op mixes values.


def _named_dims(given: dict[str, Any], tensor: Tensor) -> Iterable[int]:
    dims = given.get("dim", given.get("dims"))
    return [dims] if isinstance(dims, int) else dims or range(tensor.ndim)


def _contracted(given: dict[str, Any], tensor: Tensor) -> Iterable[int]:
    *_, left, right = (each for each in given.values() if isinstance(each, Tensor))
    return [-1] * (tensor is left) + [-2] * (tensor is right)


def _looked_up(given: dict[str, Any], tensor: Tensor) -> Iterable[int]:
    """Tokens may pick from a table."""
    return range(tensor.ndim) if tensor is next(iter(given.values())) else ()


_RULES: dict[str, _Dims] = {
    **dict.fromkeys(_POINTWISE.split(), lambda given, tensor: ()),
    **dict.fromkeys(_ALONG_DIM.split(), _named_dims),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _contracted),
    **dict.fromkeys(("embedding", "index"), _looked_up),
    **dict.fromkeys(
        ("native_layer_norm", "fused_rms_norm"),
        lambda given, tensor: range(-len(given["normalized_shape"]), 0),
    ),
    "constant_pad_nd": lambda given, tensor: (-1 - at // 2 for at, each in enumerate(given["pad"]) if each),
}


class _Axis(NamedTuple):
    dim: int
    size: int
    inner: int  # How many neighbours along the dimension belong to one token.


class Tokenwise(NamedTuple):
    is_random: bool  # Whether it draws numbers for the tokens, as dropout does.


def prove_tokenwise(trial: Callable[[int], tuple[object, object]]) -> Tokenwise:
    """`trial(tokens)` makes its inputs and runs the code. It returns the results and the inputs.

    Each result must be `[1, tokens, ...]`.
    """
    with torch.no_grad(), torch.random.fork_rng([]), _Follower() as follower:
        results, _inputs = trial(TOKENS)  # A list among them may have been filled.
    if not all(each.shape[:2] == (1, TOKENS) and follower.axis_of(each) for each in _tensors(results)):
        raise UnsafeError("it gives a result that is not one row for each token")
    del results
    if follower.made:
        raise UnsafeError("it keeps an activation for others to read")
    with torch.no_grad(), torch.random.fork_rng([]), _Log() as short:
        trial(FEW_TOKENS)
    if short.steps != follower.steps:
        raise UnsafeError("what it computes depends on the number of tokens")
    return Tokenwise(follower.is_random)


def prove_rowwise(trial: Callable[[int], object]) -> None:
    """`trial(rows)` runs the code on a batch, whose size must not go into its results."""
    numbers = []
    for rows in (1, 2):
        with torch.no_grad(), torch.random.fork_rng([]), _Log() as log:
            trial(rows)
        numbers.append([step for step in log.steps if step[1:]])
    if numbers[0] != numbers[1]:
        raise UnsafeError("what it computes depends on the number of rows")


class _Log(DispatchMode):
    """The operations that compute, with the numbers that go into their results."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[object, ...]] = []
        self._layouts: dict[object, tuple[Any, ...]] = {}

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if op.namespace not in ("aten", "prims"):
            raise UnsafeError(f"it calls {op.namespace}'s {_name_of(op)}, whose effect is not known")
        if torch.Tag.data_dependent_output in op.tags and args[0].is_meta:
            raise UnsafeError("what it computes depends on the values of its tensors")
        leaves = tree_leaves((args, kwargs))
        if not op.is_view:
            kinds = (int, float) if torch.Tag.pointwise in op.tags else (float,)
            self.steps.append((op, *(each for each in leaves if type(each) in kinds)))
        return self._run(op, args, kwargs or {}, leaves)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], leaves: list[Any]) -> object:
        """Layers repeat their operations, and most of PyTorch's meta kernels are slow."""
        tensors = _tensors(leaves)
        if op.is_view or schema_of(op).is_mutable or not (tensors and all(t.is_meta for t in tensors)):
            return op(*args, **kwargs)
        key = (
            op,
            *kwargs,
            *((*t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else repr(t) for t in leaves),
        )
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta and not _is_view_of(result, tensors):
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result


class _Follower(_Log):
    def __init__(self) -> None:
        super().__init__()
        self.is_random = False
        self.made = weakref.WeakSet[torch.UntypedStorage]()  # Those that were computed from tokens.
        self._strides = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # 0 where it holds positions.

    def axis_of(self, tensor: Tensor) -> _Axis | None:
        """Where it has its tokens, if it has any."""
        stride, dims = self._strides.get(tensor.untyped_storage()), _token_dims(tensor)
        if stride == 0:
            raise UnsafeError(_POSITIONS)
        if stride is None and len(dims) < 2:  # It may be a constant that is expanded.
            return _Axis(dims[0], size := tensor.shape[dims[0]], size // TOKENS) if dims else None
        if stride and len(dims) == 1 and (step := tensor.stride(dim := dims[0])) and not stride % step:
            is_from_first = not tensor.storage_offset() * tensor.itemsize // stride % TOKENS
            inner, rest = divmod(stride, step * tensor.itemsize)
            if is_from_first and inner and not rest and not tensor.shape[dim] % (inner * TOKENS):
                return _Axis(dim, tensor.shape[dim], inner)
        raise UnsafeError("it picks or rearranges tokens by their place in a row")

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        name, inputs = _name_of(op), _tensors((args, kwargs))
        inputs = [] if name in _UNIFORM.split() else inputs
        numbered = [each for each in inputs if self._strides.get(each.untyped_storage()) == 0]
        axes = [(t, axis) for t in inputs if all(t is not n for n in numbered) and (axis := self.axis_of(t))]
        if axes and numbered:
            raise UnsafeError(_POSITIONS)
        if axes and name != "unsafe_view" and (name in _RULES or not op.is_view):
            _admit(op, name, args, kwargs or {}, axes)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags:
            self.is_random = True
            if any(each.shape[:1] == (1,) and not _token_dims(each) for each in _tensors(result)):
                raise UnsafeError("it draws a random number for a whole sample")
        for output in _tensors(result):
            if axes and _is_view_of(output, inputs) and not schema_of(op).is_mutable:
                self.axis_of(output)
            elif axes:
                self._note_computed(name, output, axes[0][1])
            elif not op.is_view and (numbered or _token_dims(output)):
                is_uniform = name in _UNIFORM.split() and len(dims := _token_dims(output)) == 1
                step = output.stride(dims[0]) * output.shape[dims[0]] // TOKENS if is_uniform else 0
                self._strides[output.untyped_storage()] = step * output.itemsize
        return result

    def _note_computed(self, name: str, output: Tensor, axis: _Axis) -> None:
        dims = _token_dims(output)
        if len(dims) != 1 or output.shape[dims[0]] != axis.size:
            raise _mixes(name)
        stride = output.stride(dims[0]) * axis.inner * output.itemsize
        if self._strides.setdefault(output.untyped_storage(), stride) != stride:
            raise _mixes(name)
        self.made.add(output.untyped_storage())


def _admit(op: Any, name: str, args: Any, kwargs: dict[str, Any], axes: list[tuple[Tensor, _Axis]]) -> None:
    rule = _RULES["clone"] if torch.Tag.pointwise in op.tags else _RULES.get(name)
    parameters = schema_of(op).arguments
    given = {each.name: each.default_value for each in parameters}
    given |= dict(zip(given, args, strict=False)) | kwargs
    if rule is None or len({axis[1:] for _, axis in axes}) > 1:
        raise _mixes(name)
    if any(dim % tensor.ndim == axis.dim for tensor, axis in axes for dim in rule(given, tensor)):
        raise _mixes(name)


def _mixes(name: str) -> UnsafeError:
    return UnsafeError(f"its {name} may mix tokens")


def _name_of(op: Any) -> str:
    return op.overloadpacket.__name__.strip("_")


def _token_dims(tensor: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if size and not size % TOKENS]


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_view_of(output: Tensor, inputs: list[Tensor]) -> bool:
    return any(output.untyped_storage() is each.untyped_storage() for each in inputs)
