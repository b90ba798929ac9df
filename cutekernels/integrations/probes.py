"""Runs a model's own code on a small input on the CPU, to learn whether it computes what an op does.

A few numbers prove little about code that may clamp, drop out or switch on a size. So the code must also be
plain arithmetic, with no branch on its input.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from cutekernels.integrations.classes import UnsafeError

_ARITHMETIC = """
    add sub mul div truediv neg pow square sqrt rsqrt reciprocal mean sum var rms_norm layer_norm
    to type type_as float contiguous view_as_complex view_as_real
    get getitem size dim view reshape flatten unflatten squeeze unsqueeze transpose expand
    cat stack chunk split unbind repeat_interleave
"""
_PLAIN = frozenset(_ARITHMETIC.split())
_LIBRARIES = ("torch", "kernels")  # Their wrappers are not the model's code.

Proof = TypeVar("Proof", bound=Callable[..., Any])
_proofs: list[Any] = []


def remembered(proof: Proof) -> Proof:
    """Until `forget_proofs`. Most modules of a model are alike."""
    _proofs.append(functools.cache(proof))
    return _proofs[-1]


def forget_proofs() -> None:
    """Other libraries may have changed the code since."""
    for proof in _proofs:
        proof.cache_clear()


def numbers(*shape: int, seed: int = 0) -> Tensor:
    """Not drawn from the user's random generator."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def are_close(found: Any, wanted: Tensor, tolerance: float = 1e-5) -> bool:
    if not isinstance(found, Tensor) or found.shape != wanted.shape:
        return False
    return bool((found - wanted).abs().max() <= tolerance * wanted.abs().max())


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Whatever modes the user has on."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def settings_of(module: Module) -> dict[str, Any]:
    """Its plain attributes, which are all that a probe is given of it."""
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, (int, float, str, type(None))) and not name.startswith("_cutekernels")
    }


def stand_in(stock: Any, attributes: dict[str, Any]) -> Any:
    """A module of this class, made without its constructor."""
    module = object.__new__(stock)
    Module.__init__(module)
    vars(module).update(attributes)
    return module


def run_plainly(
    function: Callable[..., Any], /, *args: Any, allowed: frozenset[str] = frozenset(), **kwargs: Any
) -> Any:
    """The function's result, or None if it raises.

    Raises UnsafeError unless its code is plain arithmetic and the `allowed` functions of PyTorch.
    """
    watcher = _Watcher(_PLAIN | allowed)
    try:
        with watcher:
            result = function(*args, **kwargs)
    except UnsafeError:
        raise
    except Exception:  # Code that we do not know can raise anything.
        return None
    for code in watcher.code:
        _check_branches(code)
    return result


def definition_of(code: CodeType) -> ast.FunctionDef:
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except OSError:
        raise UnsafeError(f"the source of its {code.co_name} is not installed") from None
    except (SyntaxError, ValueError):
        definition = ast.Pass()
    if not isinstance(definition, ast.FunctionDef):
        raise UnsafeError(f"its {code.co_name} is not a plain function")
    return definition


class _Watcher(TorchFunctionMode):
    def __init__(self, allowed: frozenset[str]) -> None:
        self._allowed = allowed
        self.code: set[CodeType] = set()  # Of the model's functions that led to a call.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.strip("_")
        if name not in self._allowed and name.removeprefix("r") not in self._allowed:
            raise UnsafeError(f"it calls {name}, which our op does not")
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        for frame in itertools.takewhile(lambda frame: frame.f_code is not run_plainly.__code__, callers):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                self.code.add(frame.f_code)
        return function(*args, **kwargs or {})


@remembered
def _check_branches(code: CodeType) -> None:
    """A branch may ask about the module, about None or about Apple's GPUs: the probe takes the same side."""
    if code.co_name.startswith("<"):  # A comprehension, which is checked with the function that holds it.
        return
    tests = (
        node.test
        for node in ast.walk(definition_of(code))
        if isinstance(node, (ast.If, ast.IfExp, ast.While))
    )
    for test in tests:
        names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
        is_settled = isinstance(test, ast.Compare) and ast.unparse(test).endswith((" None", "= 'mps'"))
        if names & {*code.co_varnames, *code.co_cellvars} - {"self"} and not is_settled:
            raise UnsafeError(f"its {code.co_name} depends on whether {ast.unparse(test)}")
