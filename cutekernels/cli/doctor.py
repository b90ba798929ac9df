"""Show the card, the versions, the usable backends and the cache, with the fix for each problem."""

import argparse
import importlib.util
import pkgutil
import shutil
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

import cutekernels as ck
from cutekernels import ops
from cutekernels._terminal import in_one_line
from cutekernels.cli.arguments import OPS_BY_NAME
from cutekernels.cli.reports import Outcome, current_card, device, versions
from cutekernels.cli.trial import is_guarded
from cutekernels.core.checks import FLOATS
from cutekernels.dispatch import backends
from cutekernels.dispatch.arch import Arch
from cutekernels.dispatch.choice import CHAIN, CUTEDSL, TORCH, TRITON, read_environment
from cutekernels.dispatch.compilers import import_problem
from cutekernels.dispatch.records import dtype_name
from cutekernels.dispatch.tables import table
from cutekernels.engines.cute import cache, flash, tuning
from cutekernels.engines.cute.gemm import switch
from cutekernels.engines.cute.gemm.heuristics import LOOPS
from cutekernels.engines.cute.kernel import KERNELS
from cutekernels.testing import parity
from cutekernels.testing.builds import launches
from cutekernels.testing.table import RMS_NORM

_LEAST_DRIVER, _ITS_CUDA = "575.51.03", (12, 9)  # What CuTe DSL needs.
_INSTALL = {
    CUTEDSL: "pip install --upgrade 'nvidia-cutlass-dsl[cu13]>=4.7.1,<4.10' apache-tvm-ffi cuda-python",
    TRITON: "pip install --upgrade torch, which brings the Triton that it needs",
}


class Problem(NamedTuple):
    problem: str
    fix: str


def declare(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments of its own."""


def run(args: argparse.Namespace) -> Outcome:
    card, found = current_card(), versions()
    arch = card.arch if card else None
    faults = {backend: _fault(backend, arch, found["driver-cuda"]) for backend in _INSTALL}
    unusable = {backend: _why_not(backend, arch) or (faults.get(backend) or [None])[0] for backend in CHAIN}
    entries, stored = [status.st_size for status in cache.entries().values()], tuning.read(tuning.path())
    request, mistakes = read_environment()
    problems = [Problem(mistake, "correct that variable, or unset it") for mistake in mistakes]
    problems += [*_gpu_problems(arch, found), *_backend_problems(arch)]
    problems += [Problem(f"{name}: {each.problem}", each.fix) for name, each in faults.items() if each]
    problems += _tuning_problems(stored)
    if problem := cache.write_problem():
        problems.append(Problem(problem, "set CUTEKERNELS_CACHE_DIR to a writable folder"))
    if request.strict and (why := unusable[request.chain[0]]):
        problem = f"CUTEKERNELS_STRICT forbids a fallback, and {request.chain[0]} is not usable: {why}"
        fix = "unset CUTEKERNELS_STRICT, or set CUTEKERNELS_BACKEND to a usable one"
        problems.append(Problem(problem, fix))
    tuned = sum(owner == card for owner, _ in stored.tiles)
    form = None if card is None or unusable[CUTEDSL] else _form(card, stored)

    lines = [
        ("card", f"{card.name} ({card.arch})" if card else "PyTorch sees no NVIDIA GPU"),
        *((name, version or "none") for name, version in found.items()),
        *((f"backend {name}", f"not usable: {why}" if why else "usable") for name, why in unusable.items()),
        ("cache", f"{cache.directory()}: {len(entries)} kernels, {sum(entries) / 2**20:.1f} MiB"),
        ("tuning", f"{tuning.path()}: {len(stored.tiles)} plans, {tuned} of them for this card"),
        *([("form", form)] if form else []),
    ]
    facts: dict[str, object] = {
        "backends": {backend: {"usable": not why, "detail": why} for backend, why in unusable.items()},
        "cache": {"folder": str(cache.directory()), "kernels": len(entries), "bytes": sum(entries)},
        "tuning": {"file": str(tuning.path()), "plans": len(stored.tiles), "for_this_card": tuned},
        "form": form,
        "problems": [problem._asdict() for problem in problems],
    }
    # A compiler that fails is no reason for a fallback: its error is raised.
    chosen = next(backend for backend in request.chain if not _why_not(backend, arch))
    raises = mistakes or faults.get(chosen) or (request.strict and chosen != request.chain[0])
    fate = "raise an error" if raises else f"run on {chosen}"
    verdict = f"Problems: {len(problems) or 'none'}. Calls will {fate}."
    advice = [f"\n{each.problem}\n  Fix: {each.fix}" for each in problems]
    return Outcome(not problems, verdict, facts, [table((), lines), *advice, ""])


def _form(card: tuning.Card, stored: tuning.Stored) -> str:
    """That of the fused losses and the gated MLP, with the command that changes it."""
    if card.arch not in LOOPS:
        return f"library: the GEMM has no main loop for {card.arch}"
    if not is_guarded(card.arch):
        return "epilogue, but where `cutekernels tune` finds the library form faster"
    stamps = {key: stamp for (owner, key), stamp in stored.stamps.items() if owner == card}
    known = [key for key in stamps if key.kernel in KERNELS]
    passed = [key for key in known if stamps[key] == switch.stamp_of(KERNELS[key.kernel])]
    if len(passed) < len(stamps):
        return (
            f"library for {len(stamps) - len(passed)} of {len(stamps)} plans: {tuning.describe_lapse(card)}"
        )
    if on := [f"{key}\n" for key in passed if not stored.tiles[card, key].get("library")]:
        return f"epilogue for\n{''.join(on)}and library for the rest; {switch.WAY_OFF}"
    if passed:
        return "library: Blackwell's main loop passed, and was the slower"
    return f"library: {switch.OFF}. To set this card up, run `cutekernels tune --model NAME`"


def _fault(backend: str, arch: Arch | None, driver: str | None) -> Problem | None:
    """What stops a backend that the dispatcher would choose from building, loading and running a kernel."""
    if arch is None or _why_not(backend, arch):
        return None
    if backend == CUTEDSL and driver and tuple(map(int, driver.split("."))) < _ITS_CUDA:
        fix = f"upgrade the driver to {_LEAST_DRIVER} or later"
        return Problem(f"the driver runs only CUDA {driver}", fix)
    case = RMS_NORM.case(2, 64, frozen=("x", "weight"))
    try:
        if backend == CUTEDSL:  # The cache could hide a compiler that no longer works.
            from cutekernels.engines.cute import jit

            jit.link(jit.object_code(launches(case, str(arch))[0], arch))
        parity.check_accuracy(case, backend, device())
    except Exception as error:  # A broken install can raise anything.
        return Problem(f"a small kernel failed: {in_one_line(error)}", _INSTALL[backend])
    return None


def _why_not(backend: str, arch: Arch | None) -> str | None:
    if backend == TORCH:
        return None
    if arch is None:
        return "it needs an NVIDIA GPU"
    refusal = backends.arch_refusal(backend, arch)
    return refusal and refusal.detail


def _gpu_problems(arch: Arch | None, found: dict[str, str | None]) -> Iterator[Problem]:
    driver, built = found["driver-cuda"], found["torch-cuda"]
    if arch is None and (driver or shutil.which("nvidia-smi")):
        if not built:
            fix = "install a CUDA build of PyTorch"
        elif driver and int(float(driver)) < int(float(built)):
            fix = f"upgrade the driver: it runs CUDA {driver}, and PyTorch needs {built}"
        else:
            fix = "check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it"
        yield Problem("an NVIDIA driver is installed, but PyTorch sees no GPU", fix)
    if arch is not None:
        builds = [Arch.parse(name.replace("compute", "sm")) for name in torch.cuda.get_arch_list()]
        if builds and arch.major > max(builds).major:
            yield Problem(f"this PyTorch has no kernels for {arch}", "install a build for a newer CUDA")


def _backend_problems(arch: Arch | None) -> Iterator[Problem]:
    """A card that is too old for a backend has no fix, and is no problem. Nor is another system."""
    if sys.platform != "linux":
        return
    for backend, fix in _INSTALL.items():
        if arch is None:
            if torch.version.cuda and (problem := import_problem(backend)):
                yield Problem(f"{backend}: {problem}", fix)
        elif arch >= backends.OLDEST[backend] and (refusal := backends.arch_refusal(backend, arch)):
            yield Problem(f"{backend}: {refusal.detail}", fix)
    if not _why_not(CUTEDSL, arch) and (problem := flash.import_problem()):
        yield Problem(f"attention falls back from {CUTEDSL}: {problem}", flash.fix())


def _tuning_problems(stored: tuning.Stored) -> Iterator[Problem]:
    for problem in stored.problems:
        yield Problem(problem, "repair or remove it, and run `cutekernels tune`")
    for family in pkgutil.iter_modules(ops.__path__):
        module = f"{ops.__name__}.{family.name}.nvidia_cutedsl"
        if family.ispkg and importlib.util.find_spec(module):
            importlib.import_module(module)
    for (card, key), fields in stored.tiles.items():
        try:
            # A kernel reads interleaved 16-bit values as int32 pairs.
            if key.kernel not in KERNELS or key.dtype not in map(dtype_name, (*FLOATS, torch.int32)):
                raise ValueError("there is no such kernel")
            if key.op not in _users_of(key.kernel):
                raise ValueError("no op of that name runs that kernel")
            tuning.legal_tile(KERNELS[key.kernel], key, card.arch, fields)
        except ValueError as error:
            yield Problem(tuning.describe_illegal(card, key, str(error)), "remove it, or tune that op again")


def _users_of(kernel: str) -> set[str]:
    """The names that calls of a kernel's family are recorded under."""
    family = kernel.partition(".")[0]
    heads = ["fused_linear_cross_entropy", "fused_linear_logprob"]
    gates = ["gated_mlp.swiglu", "gated_mlp.geglu"]
    experts = "gather gate_up swiglu geglu down combine input_grad weight_grad bias_grad adapter adapter_grad"
    projections = "linear", "linears", "gated_mlp"
    fused = {
        "cross_entropy": [f"{head}.loss" for head in heads],
        "linear_loss": [f"{head}.{task}" for head in heads for task in ("measure", "loss")],
        "divergence": ["fused_linear_jsd.loss"],
        "experts": [f"moe_mlp.{task}" for task in experts.split()],
        "casting": [f"{op}.{task}" for op in projections for task in ("measure", "cast")],
        "delta_rule": [f"gated_delta_rule.{task}" for task in ("solve", "scan", "gradients")],
        "glu": gates,
        "linear": [*gates, "gated_mlp.input_grad"],
        "lora": [
            *gates,
            *(f"{op}.{task}" for op in projections for task in ("adapter", "adapter_grad", "dropout")),
        ],
        "scaling": [f"{name}.scale" for name, op in OPS_BY_NAME.items() if op.is_fused_linear],
    }
    own = (name for name in OPS_BY_NAME if getattr(ck, name).__module__.split(".")[2] == family)
    return {*own, *fused.get(family, ())}
