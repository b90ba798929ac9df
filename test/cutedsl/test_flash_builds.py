"""Compiles a sample of FlashAttention-4's kernels with no GPU. `helpers/flash_builds.py` has the table."""

from pathlib import Path

import flash_builds
import pytest

from cutekernels.dispatch.arch import Arch
from cutekernels.engines.cute import flash
from cutekernels.ops.attention.ahead import passes_in

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize(
    ("arch", "row"),
    [
        ("sm_100", "Row(is_packed=False, is_causal=False, deterministic=True)"),  # Persistent, and 2-CTA.
        ("sm_120", "Row(group=1, window=128)"),
    ],
)
def test_both_passes_build_into_the_cache(arch, row, python, tmp_path):
    script = f"""
        import sys
        sys.path.append({str(Path(flash_builds.__file__).parent)!r})
        from flash_builds import Arch, Row, build
        assert build({row}, Arch.parse({arch!r})) == "built"
    """
    assert "FakeTensor" not in python(script, CUTEKERNELS_CACHE_DIR=str(tmp_path))()
    kernels = list(tmp_path.glob(f"flash-attn-4/{flash.Target(Arch.parse(arch))}-*/*/*/*.o"))
    assert {path.parent.name for path in kernels} == {"fwd", "bwd_pre", "bwd", "bwd_post"}
    assert all(arch.encode() in path.read_bytes() for path in kernels)


@pytest.mark.parametrize("arch", [Arch(10, 0), Arch(10, 3), Arch(12, 0)], ids=str)
def test_the_table_has_every_kernel_size_and_is_refused_only_where_documented(arch):
    sizes = set()
    for row in flash_builds.table():
        passes = passes_in(row.calls(arch))
        is_refused = arch.major == 12 and (row.size > 128 or row.softcap or row.sinks or row.deterministic)
        assert [each.phase for each in passes] == ([] if is_refused else ["forward", "backward"]), row
        sizes |= {each.query[3] for each in passes}
    assert sizes == {*range(8, 129, 8), *(() if arch.major == 12 else (192, 256))}


def test_a_process_that_has_loaded_it_cannot_pretend():
    assert flash.import_problem() is None
    with pytest.raises(RuntimeError, match="only in a new process"):
        flash.pretend(flash.Target(Arch(10, 0)))
