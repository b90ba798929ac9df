import pytest


def test_import_loads_no_compiler_and_does_not_touch_cuda(python):
    script = """
        import sys, torch
        before = set(sys.modules)
        import cutekernels as ck
        ck.rms_norm(torch.ones(2, 8, requires_grad=True)).sum().backward()
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert not loaded & {"cutlass", "triton", "tvm_ffi", "cuda", "rich", "pytest"}, loaded
        assert not torch.cuda.is_initialized()
    """
    python(script)()


@pytest.mark.compiler
def test_loading_the_compiler_leaves_jax_until_it_is_asked_for(python, tmp_path):
    (tmp_path / "jax.py").write_text("import sys; sys.asked_for_jax = True; raise ImportError")
    script = f"""
        import gc, sys
        sys.path.insert(0, {str(tmp_path)!r})
        from cutekernels.dispatch.compilers import import_problem
        assert import_problem("nvidia-cutedsl") is None
        assert gc.isenabled() and not hasattr(sys, "asked_for_jax")
        import cutlass.jax
        assert not cutlass.jax.is_available()
        assert sys.asked_for_jax
    """
    python(script)()
