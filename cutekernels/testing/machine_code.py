"""Compiles a launch for any architecture and reads what the assembler made of it. Needs no GPU."""

import functools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cutekernels.dispatch.arch import Arch
from cutekernels.ops._cute.plan import RowPlan


class Instruction(NamedTuple):
    address: int
    conditional: bool
    opcode: str  # With its modifiers, as in "LDG.E.128".
    operands: str


class MachineCode(NamedTuple):
    ptx: str
    listing: str  # All that cuobjdump says, of a column sum's second stage too.
    instructions: list[Instruction]  # Of the row kernel.
    registers: int
    spills: bool


@functools.cache
def cuobjdump() -> tuple[tuple[int, ...], str]:
    """The release and the path of the newer of Triton's and a toolkit's."""
    from triton import knobs

    def release(path: str) -> tuple[int, ...]:
        text = subprocess.check_output([path, "--version"], text=True)
        return tuple(map(int, re.findall(r"release (\d+)\.(\d+)", text)[0]))

    paths = filter(None, (knobs.nvidia.cuobjdump.path, shutil.which("cuobjdump")))
    return max((release(path), path) for path in paths)


def machine_code(plans: Sequence[RowPlan], arch: Arch) -> MachineCode:
    from cutekernels.ops._cute.jit import compile_plans

    with tempfile.TemporaryDirectory() as folder:
        compile_plans(plans, arch, f"--keep-ptx --keep-cubin --dump-dir {folder}")
        [ptx], [cubin] = Path(folder).glob("*.ptx"), Path(folder).glob("*.cubin")
        source = ptx.read_text()
        listing = subprocess.check_output([cuobjdump()[1], "-res-usage", "-sass", cubin], text=True)
    [registers] = re.findall(r"Function kernel_cutlass_rows\S*\s+REG:(\d+)", listing)
    [body] = (part for part in listing.split("Function : ") if part.startswith("kernel_cutlass_rows"))
    instructions = [
        Instruction(int(address, 16), bool(guard), opcode, operands.strip())
        for address, guard, opcode, operands in re.findall(r"/\*(\w{4,})\*/\s+(@\S+ )?([\w.]+)(.*?);", body)
    ]
    spills = set(re.findall(r"(?:STACK|LOCAL):(\d+)", listing)) != {"0"}
    return MachineCode(source, listing, instructions, int(registers), spills)
