"""Runs a kernel's own host code with no GPU, to learn the grid and the parameters that it gives CUDA."""

import ctypes
import json
import re
import tempfile
import zlib
from ctypes import POINTER, c_float, c_int32, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import NamedTuple

from cutlass._mlir import ir
from cutlass._mlir.execution_engine import ExecutionEngine

from cutekernels.engines.cute import cache, jit

_CLUSTER_DIMENSION = 4  # Of `cudaLaunchAttributeID`.
_TYPES = {"i32": c_int32, "i64": c_int64, "f32": c_float, "!llvm.ptr": c_void_p}
_EXTERNALS = """
llvm.func @printf(!llvm.ptr, ...) -> i32
llvm.func @_cudaLaunchKernelEx(!llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
"""


class Parameter(NamedTuple):
    name: str
    kind: str  # Its type in PTX, which is "b8" for a structure.
    value: bytes


class Grid(NamedTuple):
    ptx: str
    entry: str
    blocks: list[int]
    threads: list[int]
    cluster: list[int]
    shared_bytes: int
    parameters: list[Parameter]


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _Configuration(ctypes.Structure):
    """A `cudaLaunchConfig_t`."""

    _fields_ = (
        ("blocks", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_size_t),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("count", c_uint),
    )


def first_grid(call):
    """Any second one only adds up partial sums."""
    (ptx, host), grids = _built(call.plans, call.arch), []
    entry = re.search(r"addressof @kernels_(\w+)", host)[1]
    declared = re.findall(rf"\.(\w\d+) ({entry}_param_\d+)(?:\[(\d+)\])?", ptx)

    @ctypes.CFUNCTYPE(c_int32, POINTER(_Configuration), c_void_p, POINTER(c_void_p))
    def launch(configuration, _, pointers):
        given = configuration.contents
        attributes = {each.id: each.value[:3] for each in given.attributes[: given.count]}
        shape = given.blocks[:], given.threads[:], attributes.get(_CLUSTER_DIMENSION, [1, 1, 1])
        parameters = [
            Parameter(name, kind, ctypes.string_at(pointers[index], int(count or 1) * int(kind[1:]) // 8))
            for index, (kind, name, count) in enumerate(declared)
        ]
        grids.append(Grid(ptx, entry, *shape, given.shared_bytes, parameters))
        return 1  # An error, at which the host code returns.

    _run(host, launch, [*call.values, None, *call.addresses])
    [grid] = grids
    return grid


def _built(plans, arch):
    """The PTX, and the host function's IR from its arguments on. By way of the kernel cache."""

    def build():
        with tempfile.TemporaryDirectory() as folder:
            module = str(jit.compile_plans(plans, arch, f"--keep-ptx --dump-dir {folder}").ir_module)
            [ptx] = Path(folder).glob("*.ptx")
            host = re.search(r"^  llvm\.func @cutlass_launch\w*(.*?^  })", module, re.S | re.M)[1]
            return zlib.compress(json.dumps([ptx.read_text(), host]).encode())

    entry = cache.fetch(f"PTX and host code {jit.cache_key(plans, arch)}", build, jit.sources_of(plans[0]))
    return json.loads(zlib.decompress(entry))


def _run(host, launch, arguments):
    """Its globals are the kernels' handles and its messages, for which zeros will do."""
    names = set(re.findall(r'addressof (@\w+|@"[^"]*")', host))
    blanks = "".join(f"llvm.mlir.global internal {name}(0 : i64) : i64\n" for name in names)
    kinds = re.findall(r"%arg\d+: ([!\w.]+)", host)
    values, status = [_TYPES[kind](each) for kind, each in zip(kinds, arguments, strict=True)], c_int32()
    pointers = [ctypes.addressof(each) for each in (*values, status)]
    with ir.Context():
        engine = ExecutionEngine(ir.Module.parse(f"{_EXTERNALS}{blanks}llvm.func @host{host}"))
        engine.raw_register_runtime("_cudaLaunchKernelEx", ctypes.cast(launch, c_void_p))
        ctypes.CFUNCTYPE(None, c_void_p)(engine.raw_lookup("host"))((c_void_p * len(pointers))(*pointers))
