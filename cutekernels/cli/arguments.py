"""Shapes, dtypes and architectures as people type them, and the calls that they describe."""

import argparse
import ast
import functools
import re
from typing import NamedTuple, NoReturn

import torch

import cutekernels as ck
from cutekernels._compiling import usual_workers
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CHAIN, check_backend
from cutekernels.dispatch.records import dtype_name
from cutekernels.ops.delta_rule.nvidia_cutedsl.chunks import refusal
from cutekernels.testing.cases import Case, Shape
from cutekernels.testing.table import OPS
from cutekernels.testing.typical import shape_problem, typical_case, usual_shapes

OPS_BY_NAME = {op.name: op for op in OPS}

_DTYPES = {
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float16: ("fp16", "float16", "f16", "half"),
    torch.float32: ("fp32", "float32", "f32", "float"),
}
_THOUSANDS = r"(?<!\d)\d{{1,3}}({}\d{{3}})+(?!\d)"  # Takes the separator.


class UsageError(Exception):
    """A mistake in the arguments, which gets one line."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class Recipe(NamedTuple):
    """A typical call, in a form that can go to another process."""

    op: str
    shape: Shape
    dtype: torch.dtype
    options: dict[str, object]

    @property
    def case(self) -> Case:
        return typical_case(OPS_BY_NAME[self.op], self.shape, self.dtype, self.options)

    def __str__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options.items())
        return "-".join([self.op, "x".join(map(str, self.shape)), dtype_name(self.dtype), *options])


def add_call(parser: argparse.ArgumentParser) -> None:
    """The arguments that `recipes` reads. Each may be repeated."""
    add = functools.partial(parser.add_argument, nargs="+", action="extend")
    names = f"{', '.join(OPS_BY_NAME)}; all by default, but in `explain`"
    sizes = "of the first input, as 4096x8192 or 4096,8192; with matmuls, tokens x hidden x their width"
    add("--op", type=op, choices=OPS_BY_NAME, metavar="OP", help=names)
    add("--shape", type=shape, help=sizes)
    add("--dtype", type=dtype, help="bf16, fp16 or fp32")
    add("--option", type=option, metavar="NAME=VALUE", help="a keyword, such as softcap=30")


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=count, default=usual_workers(), help="the most processes; default: %(default)s"
    )


def recipes(args: argparse.Namespace) -> list[Recipe]:
    """The calls that the arguments describe. With no op named, ops that cannot take them are left out."""
    found, problems = [], []
    for name in dict.fromkeys(args.op or OPS_BY_NAME):
        for size in dict.fromkeys(args.shape or usual_shapes(OPS_BY_NAME[name])):
            for kind in dict.fromkeys(args.dtype or [torch.bfloat16]):
                recipe = Recipe(name, size, kind, dict(args.option or ()))
                if problem := _problem(recipe):
                    problems.append(problem)
                elif args.op or _has_kernel(recipe):
                    found.append(recipe)
    if problems and (args.op or not found):
        raise UsageError(problems[0])
    return found


def _has_kernel(recipe: Recipe) -> bool:
    """Whether CuTe DSL has one for the dtype, and for the delta rule's head size."""
    case = recipe.case
    if case.op.is_delta_rule:
        return not refusal(case.dtype, case.shape[-1])
    return not (case.op.is_attention and case.dtype == torch.float32)


def _problem(recipe: Recipe) -> str | None:
    typed = "x".join(map(str, recipe.shape))
    if problem := shape_problem(OPS_BY_NAME[recipe.op], recipe.shape):
        return f"argument --shape: {problem}; got {typed}"
    try:
        case = recipe.case
        with ck.use_backend("torch"):
            ck.explain(case.op.function, **case.arguments("meta"))
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        return f"{recipe.op} at {typed}: {str(error).splitlines()[0]}"
    return None


def op(text: str) -> str:
    return text.lower().replace("-", "_")


def backend(text: str) -> str:
    try:
        return check_backend(text, "it", CHAIN)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("it ")) from None


def shape(text: str) -> Shape:
    """Sizes are parted by `x`, by commas or by spaces. Where that could mean thousands too, it is refused."""
    plain = re.sub(r"\s*[x×*]\s*", "x", re.sub(r"\s*,\s*", ",", text.lower().strip(" ()[]")))
    if re.search("[x,]", plain):  # Then spaces can only group thousands.
        plain = re.sub(_THOUSANDS.format(r"\s"), lambda number: "".join(number[0].split()), plain)
    is_grouped = re.fullmatch(_THOUSANDS.format(r"\s"), plain) or re.search(r"[,\s]0\d\d(?!\d)", plain)
    if is_grouped or ("x" in plain and re.search(_THOUSANDS.format(","), plain)):
        raise argparse.ArgumentTypeError(f"must have no thousands separators, as in 8192x4096; got {text!r}")
    sizes = re.split(r"[x,]|\s+", plain)
    if not all(re.fullmatch(r"0*[1-9]\d{0,11}", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"must be positive sizes, as 4096x8192 or 4096,8192; got {text!r}")
    return tuple(map(int, sizes))


def dtype(text: str) -> torch.dtype:
    for kind, names in _DTYPES.items():
        if text.lower().removeprefix("torch.") in names:
            return kind
    raise argparse.ArgumentTypeError(f"must be bf16, fp16 or fp32; got {text!r}")


def arch(text: str) -> Arch:
    try:
        return Arch.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("arch ")) from None


def option(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"must look like softcap=30; got {text!r}")
    try:
        return name, ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    except (ValueError, SyntaxError):
        return name, value


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1; got {text!r}")
    return int(text)
