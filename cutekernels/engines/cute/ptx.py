"""What the DSL lacks: predicated loads and stores, exact roundings, and branches without its parser.

Every supported chip has these instructions. Addresses count bytes: Int64 in global memory, Int32 in shared.
Here and in all traced code, a Python number may stand for a traced one that is known at compile time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from cutekernels._compat import ir, llvm, scf

Value: TypeAlias = cutlass.Numeric  # A traced number of any type.
Words = list[Uint32]  # Memory as it lies, not yet converted.

HALVES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_CONSTRAINTS = {Boolean: "b", Int32: "r", Uint32: "r", Int64: "l", Float32: "f"}


def asm(
    text: str, *inputs: Value, outputs: Sequence[type[Value]] = (), pure: bool = False, updates: int = 0
) -> list[Value]:
    """Inline PTX, in which `$0`, `$1`... are the outputs and then the inputs.

    The first inputs that it `updates` are in the registers of the first outputs.
    """
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in outputs] + [*map(str, range(updates))]
    constraints += [_CONSTRAINTS[type(each)] for each in inputs[updates:]]
    kinds = [kind.mlir_type for kind in outputs]
    result_type = llvm.StructType.get_literal(kinds) if len(kinds) > 1 else next(iter(kinds), None)
    values = [value.ir_value() for value in inputs]
    result = llvm.inline_asm(result_type, values, text, ",".join(constraints), has_side_effects=not pure)
    if len(kinds) <= 1:
        return [kind(result) for kind in outputs]
    return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(outputs)]


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def vector_suffix(count: int) -> str:
    return f".v{count}.b32" if count > 1 else ".b32"


@contextmanager
def when(condition: Boolean) -> Iterator[None]:
    """A branch taken at run time. Values made inside it cannot be used after it."""
    if condition is True:
        yield
        return
    branch = scf.IfOp(Boolean(condition).ir_value())
    with ir.InsertionPoint(branch.then_block):
        yield
        cutlass.yield_out()


def sync_named_barrier(barrier: int, threads: int) -> None:
    """For some of a block's warps. The aligned `bar.sync` needs the whole block to reach one instruction."""
    asm(f"barrier.sync {barrier}, {threads};")


def loop(start: Int32, stop: Int32, step: Int32 = 1) -> Iterator[Int32]:
    """A loop run at run time, whose body is traced once."""
    bounds = [Int32(bound).ir_value() for bound in (start, stop, step)]
    for index in cutlass.for_generate(*bounds, unroll=cutlass.LoopUnroll(count=1)):
        yield Int32(index)
        cutlass.yield_out()


def mad_wide(address: Int64, index: Uint32, stride: Uint32) -> Int64:
    """`address + index * stride` in one instruction. The assembler would make three of a `mad.wide`."""
    text = (
        "{ .reg .b32 a, b; mov.b64 {a, b}, $1; mad.lo.cc.u32 a, $2, $3, a; madc.hi.u32 b, $2, $3, b; "
        "mov.b64 $0, {a, b}; }"
    )
    return asm(text, address, index, stride, outputs=[Int64], pure=True)[0]


def ceil_div(size: Int32, unit: int) -> Int32:
    """Unsigned, which spares the instructions that correct for a sign."""
    return Int32(Uint32(size + (unit - 1)) // unit)


def pinned(value: Value) -> Value:
    """The same value, after a shuffle. The assembler cannot then derive it anew inside a loop."""
    return type(value)(cute.arch.shuffle_sync(value, cute.arch.lane_idx()))


def both(first: Boolean, second: Boolean) -> Boolean:
    """`and`, which stays a Python bool where it can."""
    if first is False or second is False:
        return False
    return second if first is True else first if second is True else first & second


def select(condition: Boolean, chosen: Value, otherwise: Value) -> Value:
    """Of `chosen`'s type. The condition may be a Python bool."""
    if isinstance(condition, bool):
        return chosen if condition else type(chosen)(otherwise)
    kind = type(chosen)
    return kind(cutlass.select_(condition, chosen, kind(otherwise)))


def load(opcode: str, address: Int32 | Int64, count: int = 1, predicate: Boolean = True) -> Words:
    """`count` registers from one load instruction, and zeros where the predicate is false."""
    if predicate is False:
        return [Uint32(0)] * count
    text = f"{opcode} {registers(0, count)}, [${count}];"
    if predicate is True:
        return asm(text, address, outputs=[Uint32] * count)
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(count))
    return asm(f"{zeros}@${count + 1} {text}", address, predicate, outputs=[Uint32] * count)


def load_int64(opcode: str, address: Int64, predicate: Boolean) -> Int64:
    """`opcode` lacks only the type."""
    low, high = load(f"{opcode}.v2.b32", address, 2, predicate)
    return Int64(high) << 32 | Int64(low)


def store(opcode: str, address: Int32 | Int64, values: Sequence[Value], predicate: Boolean = True) -> None:
    text = f"{opcode} [$0], {registers(1, len(values))};"
    if predicate is True:
        asm(text, address, *values)
    elif predicate is not False:
        asm(f"@${len(values) + 1} {text}", address, *values, predicate)


def load_element(address: Int64, dtype: torch.dtype, predicate: Boolean = True) -> Value:
    """From global memory: a Float32, or an Int32, which is the low half of an int64."""
    words = load(f"ld.global.u{8 * min(dtype.itemsize, 4)}", address, 1, predicate)
    return unpack(words, dtype)[0] if dtype.is_floating_point else Int32(words[0])


def store_element(address: Int64, value: Value, dtype: torch.dtype, predicate: Boolean = True) -> None:
    """To global memory."""
    if dtype.is_floating_point:
        bits = pack([Float32(value)] * 2, dtype)[0]
    else:
        bits = {torch.int64: Int64, torch.int32: Int32}[dtype](value)
    store(f"st.global.b{8 * dtype.itemsize}", address, [bits], predicate)


def load_vectors(opcode: str, address: Int32 | Int64, count: int, vector: int, predicate: Boolean) -> Words:
    """`count` words, `vector` at a time. `opcode` lacks only the type."""
    opcode, firsts = opcode + vector_suffix(vector), range(0, count, vector)
    return [word for i in firsts for word in load(opcode, address + 4 * i, vector, predicate)]


def store_vectors(
    opcode: str, address: Int32 | Int64, values: Sequence[Value], vector: int, predicate: Boolean
) -> None:
    for i in range(0, len(values), vector):
        store(opcode + vector_suffix(vector), address + 4 * i, values[i : i + vector], predicate)


def shared_memory(alignment: int = 128) -> Int32:
    """The address of the block's shared memory."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=alignment).toint())


def load_shared(address: Int32, count: int, predicate: Boolean = True) -> Words:
    return load_vectors("ld.shared", address, count, min(count, 4), predicate)


def store_shared(address: Int32, values: Sequence[Value], predicate: Boolean = True) -> None:
    store_vectors("st.shared", address, values, min(len(values), 4), predicate)


def copy_async(shared: Int32, source: Int64, size: int, valid: Int32, predicate: Boolean = True) -> None:
    """Start copying `valid` bytes to shared memory, followed by zeros up to `size`."""
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$0], [$1], {size}, $2;"
    if predicate is True:
        asm(text, shared, source, Int32(valid))
    else:
        asm(f"@$3 {text}", shared, source, Int32(valid), predicate)


def copy_granule_async(shared: Int32, source: Int64, exists: Boolean) -> None:
    """Start copying 16 bytes or else zeros, and bringing the rest of their 128-byte line into L2."""
    asm("cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", shared, source, ~exists)


def prefetch(address: Int64, size: Int32) -> None:
    """Start bringing whole granules into L2."""
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", address, Int32(size))


def store_remote(block: Int32, address: Int32, values: Sequence[Float32], barrier: Int32) -> None:
    """Store to the shared memory of a block of this cluster, and count the bytes on its mbarrier."""
    asm(
        "{ .reg .b32 a, b; mapa.shared::cluster.u32 a, $1, $0; mapa.shared::cluster.u32 b, $2, $0; "
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{vector_suffix(len(values))} "
        f"[a], {registers(3, len(values))}, [b]; }}",
        block,
        address,
        barrier,
        *values,
    )


class Variable:
    """Registers that keep their values from one iteration of a loop to the next."""

    def __init__(self, initial: Sequence[Value]) -> None:
        self._count = len(initial)
        self._registers = cute.make_rmem_tensor(self._count, type(initial[0]))
        self.set(initial)

    def get(self) -> list[Value]:
        return [self._registers[i] for i in range(self._count)]

    def set(self, values: Sequence[Value]) -> None:
        for i, value in enumerate(values):
            self._registers[i] = value


def amended(condition: Boolean, usual: Sequence[Value], rare: Callable[[], Sequence[Value]]) -> list[Value]:
    """`rare()` where the condition holds. It is traced inside a branch, so other warps pay nothing for it."""
    result = Variable(usual)
    with when(condition):
        result.set(rare())
    return result.get()


def function(opcode: str, *values: Float32) -> Float32:
    """One instruction."""
    operands = ", ".join(f"${i}" for i in range(len(values) + 1))
    return asm(f"{opcode}.f32 {operands};", *values, outputs=[Float32], pure=True)[0]


def butterfly(
    merge: Callable[[Float32, Float32], Float32], values: Sequence[Float32], lanes: int, step: int = 1
) -> Sequence[Float32]:
    """Each value, merged over every aligned group of this many lanes, which lie `step` apart.

    They all get the same bits.
    """
    for bit in range(lanes.bit_length() - 1):
        values = [merge(each, Float32(cute.arch.shuffle_sync_bfly(each, step << bit))) for each in values]
    return values


def warp_max(value: Float32) -> Float32:
    """The largest of a warp's values, none of them NaN, in one reduction of integers that sort alike."""

    def sortable(bits: Int32) -> Int32:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    return sortable(cute.arch.warp_redux_sync(sortable(value.bitcast(Int32)), "max")).bitcast(Float32)


def unpack(words: Words, dtype: torch.dtype) -> list[Float32]:
    if dtype == torch.float32:
        return [word.bitcast(Float32) for word in words]
    if dtype == torch.bfloat16:
        text = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        halves = (half for word in words for half in asm(text, word, outputs=[Uint32] * 2, pure=True))
        return [half.bitcast(Float32) for half in halves]
    half = HALVES[dtype]
    text = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; cvt.f32.{half} $0, a; cvt.f32.{half} $1, b; }}"
    return [value for word in words for value in asm(text, word, outputs=[Float32] * 2, pure=True)]


def pack(values: Sequence[Float32], dtype: torch.dtype) -> Words:
    """Rounded to the nearest even `dtype`."""
    if dtype == torch.float32:
        return [value.bitcast(Uint32) for value in values]
    text = f"cvt.rn.{HALVES[dtype]}x2.f32 $0, $2, $1;"
    return [asm(text, *values[i : i + 2], outputs=[Uint32], pure=True)[0] for i in range(0, len(values), 2)]


def pack_e4m3(values: Sequence[Float32]) -> Words:
    """Rounded to the nearest even. One that is too large gives the largest value."""
    text = (
        "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; "
        "mov.b32 $0, {a, b}; }"
    )
    return [asm(text, *values[i : i + 4], outputs=[Uint32], pure=True)[0] for i in range(0, len(values), 4)]
