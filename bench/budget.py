"""Estimate what will bound each kernel on a B200, from its sm_100a machine code. Needs no GPU."""

import argparse
import collections
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench import report
from bench.cases import RACES
from bench.machine_code import Function, Instruction, MachineCode, machine_codes
from cutekernels.core.operands import Role
from cutekernels.core.sizes import round_up
from cutekernels.dispatch.arch import WARP, Arch
from cutekernels.engines.cute.element.plan import ElementPlan
from cutekernels.engines.cute.row.plan import SCHEDULER_REGISTERS, RowPlan
from cutekernels.testing.builds import launches

# The bytes for each SM in each clock, and what it can do in that time.
BYTES_PER_CLOCK = {"sm_90": 4.8e12 / 132 / 1.98e9, "sm_100": 8e12 / 148 / 1.965e9}
PER_CLOCK = 128, 128, 16  # Instructions issued, fp32 operations and special functions.
# The estimates are for row kernels, and the convolution has none.
OPS = tuple(dict.fromkeys(race.op for race in RACES if race.op != "causal_conv1d"))


class Estimate(NamedTuple):
    instructions: float  # For each byte that must move.
    arithmetic: float  # fp32 additions and multiplications. A packed one takes the time of two.
    special: float
    in_flight: int  # Bytes of loads that an SM's resident threads can have under way.


def estimates(plans: Sequence[RowPlan], name: str) -> list[Estimate]:
    arch = Arch.parse(name)
    codes = machine_codes([(plan,) for plan in plans], arch)
    return [_estimate(plan, row_function(code), arch) for plan, code in zip(plans, codes, strict=True)]


def row_function(code: MachineCode) -> Function:
    [function] = (each for each in code.functions if "column_sums" not in each.name)
    return function


def _estimate(plan: RowPlan, code: Function, arch: Arch) -> Estimate:
    tile = plan.tile
    counts = executed(code.instructions, plan)
    read = sum(operand.itemsize for operand in plan.having(Role.READ))
    if not read:  # It looks up a row of its first table for each of its first indices.
        read = plan.having(Role.LOOKUP)[0].itemsize * max(plan.having(Role.ROW_INPUT)[0].width, 1)
    moved = plan.width * (read + sum(operand.itemsize for operand in plan.having(Role.WRITE)))
    per_byte = tile.lanes * tile.cluster * plan.spread / moved
    loads = tile.rows * min(tile.block_columns, plan.width) * read
    in_flight = loads * max(tile.stages, 1) * (tile.resident or _blocks_on_an_sm(plan, code, arch))
    arithmetic = sum(counts[name] + 2 * counts[f"{name}2"] for name in ("FADD", "FMUL", "FFMA"))
    return Estimate(counts.total() * per_byte, arithmetic * per_byte, counts["MUFU"] * per_byte, in_flight)


def executed(instructions: Sequence[Instruction], plan: RowPlan) -> collections.Counter[str]:
    """How often a thread runs each kind of instruction for one row.

    A branch round code that moves no row is counted as taken: such code serves one warp, or rare values.
    """

    def moves_rows(start: int, stop: int) -> bool:
        inside = (each.opcode for each in instructions if start <= each.address < stop)
        return any(re.match(r"(LDG|STG|LDGSTS)\..*\b(128|256)", opcode) for opcode in inside)

    end = next(each.address for each in instructions if each.opcode == "EXIT" and not each.conditional)
    jumps = [
        (each.address, int(each.operands.rpartition(" ")[2], 16))
        for each in instructions
        if each.opcode in ("BRA", "BRA.U") and each.address < end
    ]
    loops = [(target, at) for at, target in jumps if target < at and moves_rows(target, at)]
    targets = {at: target for at, target in jumps if at < target <= end and not moves_rows(at, target)}
    counts: collections.Counter[str] = collections.Counter()
    # A persistent grid loops over rows, and does the rest once for them all. Other loops are over parts.
    turns, once = (1, 0) if plan.tile.resident else (plan.width // plan.tile.part_columns, 1)
    resume = 0
    for each in instructions:
        if resume <= each.address <= end:
            looped = any(start <= each.address <= stop for start, stop in loops)
            counts[each.opcode.partition(".")[0]] += turns if looped else once
            resume = targets.get(each.address, 0)
    return counts


def _blocks_on_an_sm(plan: RowPlan, code: Function, arch: Arch) -> int:
    warps = 4 * (SCHEDULER_REGISTERS // (WARP * round_up(code.registers, 8)))
    most = min(warps * WARP // plan.tile.threads, arch.max_blocks(plan.tile.threads))
    return max(count for count in range(1, most + 1) if plan.shared_bytes <= arch.shared_bytes_each(count))


def kernels(ops: Sequence[str], arch: str) -> Iterator[tuple[str, RowPlan]]:
    """The kernels that move the rows of each raced case."""
    seen = set()
    for race in (race for race in RACES if race.op in ops):
        for plan, *_ in launches(race.case, arch):
            if isinstance(plan, ElementPlan):  # It moves no rows.
                continue
            assert isinstance(plan, RowPlan), f"no estimate is written for a {type(plan).__name__}"
            if plan.width >= 128 and repr(plan) not in seen:
                seen.add(repr(plan))
                yield f"{race.op} {plan.width}: {plan.key.kernel.partition('.')[2]}", plan


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.budget", description=__doc__)
    parser.add_argument("--op", nargs="+", choices=OPS, default=OPS, help="default: all")
    parser.add_argument("--arch", choices=BYTES_PER_CLOCK, default="sm_100", help="sm_90 is an H200")
    args = parser.parse_args(argv)

    titles, plans = zip(*kernels(args.op, args.arch), strict=True)
    table = report.table("for each byte of", "instructions", "fp32", "special", "KiB in flight on an SM")
    table.add_row("the budget", *(f"{each / BYTES_PER_CLOCK[args.arch]:.2f}" for each in PER_CLOCK), "")
    for title, (*counts, in_flight) in zip(titles, estimates(plans, args.arch), strict=True):
        table.add_row(title, *(f"{count:.2f}" for count in counts), str(in_flight // 1024))
    report.terminal().print(table)
    return 0


if __name__ == "__main__":
    sys.exit(main())
