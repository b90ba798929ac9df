"""A second kind of kernel is compiled, cached, tuned and built by what serves row kernels."""

import dataclasses
import sys
import types

import pytest
import torch

import cutekernels as ck
from bench.machine_code import machine_codes
from cutekernels._compiling import launches_in
from cutekernels.cli import doctor
from cutekernels.core.operands import Operands
from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import cache, tuning
from cutekernels.engines.cute.kernel import KERNELS, Kernel
from cutekernels.engines.cute.plan import Key, Plan

pytestmark = pytest.mark.compiler

ARCH, KEY = Arch(10, 0), Key("softmax", "softmax.idle", 8, "bfloat16")


@dataclasses.dataclass(frozen=True)
class Block:
    threads: int


@dataclasses.dataclass(frozen=True)
class IdlePlan(Plan):
    program, planners, traits = "idle_program", (), "idle"


class IdleKernel(Kernel):
    tile_type = Block

    def fault(self, key, arch, tile):
        return "a block is whole warps" if tile.threads % 32 else None

    def candidates(self, key, arch):
        return [Block(32), Block(64)]


def build(plans, arch, compile_):
    import cutlass.cute as cute

    @cute.kernel(preprocess=False)
    def idle():
        cute.arch.sync_threads()

    @cute.jit(preprocess=False)
    def launch(stream):
        idle().launch(grid=[1, 1, 1], block=[plans[0].tile.threads, 1, 1], stream=stream)

    return compile_(launch, [cute.runtime.make_fake_stream()])


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTEKERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "idle_program", types.SimpleNamespace(build=build, __spec__=None))
    yield IdleKernel(KEY.kernel, print, Operands)
    del KERNELS[KEY.kernel]


def call_with(plan):
    [call] = ck.explain(ck.softmax, torch.empty(2, 8, device="meta"), arch=str(ARCH))
    return dataclasses.replace(call, plan=plan)


def test_it_is_found_built_cached_and_read(kernel):
    from cutekernels.engines.cute import jit

    plan = IdlePlan(kernel="builtins:print", name="cutekernels_idle", tile=Block(32), key=KEY)
    [launch] = launches_in([call_with(plan)])
    assert callable(jit.load(launch, ARCH))
    assert cache.find(jit.cache_key(launch, ARCH))
    assert not cache.find(jit.cache_key([dataclasses.replace(plan, tile=Block(64))], ARCH))
    [code] = machine_codes([launch], ARCH)
    assert any(each.opcode.startswith("BAR") for each in code.functions[0].instructions)


def test_its_tiles_are_stored_and_checked(kernel, tuning_file, monkeypatch):
    card = tuning.Card("Pretend GPU", ARCH)
    monkeypatch.setattr(tuning, "card_of", lambda device: card)
    tuning.store(card, KEY, Block(64))
    assert tuning.tile_for(kernel, KEY, torch.device("cpu"), ARCH) == Block(64)
    tuning.store(card, KEY, Block(48))
    [problem] = doctor._tuning_problems(tuning.read(tuning_file))
    assert "a block is whole warps" in problem.problem


def test_a_plan_of_no_known_kind_is_not_passed_over():
    with pytest.raises(TypeError, match="nothing would compile or test"):
        launches_in([call_with(Block(32))])
