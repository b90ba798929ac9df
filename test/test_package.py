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
