"""Describes a launch to sentryward, and reads its verdict."""

import json
import math
import struct
import time
from importlib.metadata import version
from typing import NamedTuple

import sentryward
import torch

from cutekernels.engines.cute import cache
from proofs.host import first_grid
from proofs.rewriting import alone, anchored, respelled, sliced
from proofs.tables import table_for

PROVED, FAILED, TIMED_OUT, UNREADABLE = OUTCOMES = "proved", "FAILED", "timed out", "unreadable"
_OUTCOMES = {
    "race_free": PROVED,
    **dict.fromkeys(("not_wellsynced", "potential_race", "invalid_lifecycle"), FAILED),
    **dict.fromkeys(("timeout", "memory_budget_exceeded", "analysis_budget_exceeded"), TIMED_OUT),
}
_MEMORY_MIB = 6144
_MAP_BYTES = 128
_MAP_ELEMENTS = {6: "f16", 10: "bf16"}
_MAP_SWIZZLES = "none", "32B", "64B", "128B"


class Verdict(NamedTuple):
    outcome: str
    evidence: str
    seconds: float  # That the verifier took, whenever that was.
    is_cached: bool = False


def verify(call, folder, seconds, plant=lambda ptx: ptx):
    """The folder gets the verifier's inputs and its report. The kernel cache keeps each proof and finding."""
    grid = first_grid(call)
    tables = _tables(call, grid)
    ptx = anchored(sliced(respelled(plant(alone(grid.ptx, grid.entry)))), grid.entry, tables.keys())
    launch = json.dumps(_launch(grid, tables))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernel.ptx").write_text(ptx)
    (folder / "launch.json").write_text(launch)
    if entry := cache.find(key := f"sentryward {version('sentryward')} {launch} {ptx}"):
        return Verdict(*json.loads(entry))._replace(is_cached=True)
    verdict = _run(folder, seconds)
    if verdict.outcome in (PROVED, FAILED):
        cache.fetch(key, json.dumps(verdict).encode)
    return verdict


def _run(folder, seconds):
    source, start = folder / "kernel.ptx", time.monotonic()
    limits = {"timeout_seconds": seconds, "memory_limit_mib": _MEMORY_MIB}
    report = sentryward.verify(source, input=folder / "launch.json", **limits)
    (folder / "report.json").write_text(json.dumps(report, indent=2))
    evidence = _evidence(report, source.read_text().splitlines())
    return Verdict(_OUTCOMES.get(report["result"], UNREADABLE), evidence, time.monotonic() - start)


def _tables(call, grid):
    """The contents of each parameter's tensor, if the kernel's path depends on them."""
    operands = zip(call.addresses, call.names, strict=False)
    found = {struct.pack("<Q", address): table_for(name, call) for address, name in operands}
    return {name: found[value] for name, _, value in grid.parameters if found.get(value) is not None}


def _launch(grid, tables):
    pointer = {"type": "pointer", "space": "global"}
    declarations = [pointer | {"parameter": name, "object": name} for name in ("memory", *tables)]
    arguments, maps = [], []
    for name, kind, value in grid.parameters:
        if len(value) == _MAP_BYTES:
            declarations.append({"parameter": name, "type": "tensor_map"})
            maps.append({"parameter": name} | _tensor_map(value))
        elif kind == "f32":
            if math.isfinite(number := struct.unpack("<f", value)[0]):  # JSON has no other.
                arguments.append({"parameter": name, "type": kind, "value": number})
        elif kind != "b8" and name not in tables:  # A map's extents are never read.
            arguments.append({"parameter": name, "type": kind, "value": int.from_bytes(value, "little")})
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": grid.entry,
        "launch": {
            "grid_dim": grid.blocks,
            "block_dim": grid.threads,
            "cluster_dim": grid.cluster,
            "dynamic_shared_bytes": grid.shared_bytes,
        },
        "declarations": declarations,
        "arguments": arguments,
        "tma_descriptors": maps,
        "shape_arrays": [
            {"parameter": name, "element_type": "u64", "shapes": [_words(table)]}
            for name, table in tables.items()
        ],
    }


def _words(table):
    data = table.flatten().view(torch.uint8)
    return torch.nn.functional.pad(data, (0, -len(data) % 8)).view(torch.uint64).tolist()


def _tensor_map(value):
    """From the bytes that CuTe DSL's host code writes. Sizes are stored less one, and strides in granules."""
    address, flags, *fields = struct.unpack_from("<QI4I4x5I3x5B", value)
    rank, strides, shape, box = (flags >> 4 & 7) + 1, fields[:4], fields[4:9], fields[9:]
    return {
        "object": "memory",
        "base_byte_offset": address,
        "element_type": _MAP_ELEMENTS[flags >> 7 & 15],
        "global_shape": [each + 1 for each in shape[:rank]],
        "global_strides_bytes": [16 * each for each in strides[: rank - 1]],
        "box_shape": [each + 1 for each in box[:rank]],
        "element_strides": [1] * rank,
        "swizzle": _MAP_SWIZZLES[flags >> 13 & 3],
        "interleave": "none",
        "oob_fill": "zero",
    }


def _evidence(report, lines):
    """The first race, or else the first complaint."""

    def quoted(details):
        line = details.get("location", {}).get("line") or details.get("ptx_line")
        return f" at line {line}, `{' '.join(lines[line - 1].split())[:160]}`" if line else ""

    if races := report.get("races"):
        sides = races[0]["first"], races[0]["second"]
        return " races with ".join(f"a {s['mode']} by thread {s['actor']}{quoted(s)}" for s in sides)
    return "".join(each["code"] + quoted(each.get("details", {})) for each in report["diagnostics"][:1])
