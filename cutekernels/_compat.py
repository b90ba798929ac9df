"""Every private name of PyTorch, CuTe DSL or FlashAttention-4 that we use. A test checks that each exists.

Those in the table are looked up when they are imported from here, so that importing this needs no compiler
and no CUDA build of PyTorch.
"""

import importlib.util
import math
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as modules

Function = TypeVar("Function", bound=Callable[..., Any])

PRIVATE_NAMES = {
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "register_dataclass": "torch.utils._pytree:register_dataclass",  # The public one imports torch.export.
    "tree_map": "torch.utils._pytree:tree_map",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",  # For a subclass that only dispatches.
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "without_subclass_functions": "torch._C:DisableTorchFunctionSubclass",  # Their `__torch_function__`.
    "without_python_dispatch": "torch._C:_DisableTorchDispatch",
    "count_dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "is_transforming": "torch._C:_are_functorch_transforms_active",  # Under `torch.func`.
    "is_forward_ad_enabled": "torch._C:_is_fwd_grad_enabled",
    # Whether another backward pass may follow the running one, and read what was saved again.
    "is_graph_kept": "torch._C._autograd:_get_current_graph_task_keep_graph",
    # Whether the running backward pass fills every leaf's `.grad`, as it does unless it was given inputs.
    "accumulates_everywhere": "torch.autograd:_is_checkpoint_valid",
    "run_backward": "torch.autograd.graph:_engine_run_backward",
    "process_group_named": "torch.distributed.distributed_c10d:_resolve_process_group",
    "copy_each": "torch:_foreach_copy_",  # This and the next two take one launch.
    "zero_each": "torch:_foreach_zero_",
    "add_each": "torch:_foreach_add_",
    "scaled_mm": "torch:_scaled_mm",  # The public one has no `out=`.
    "storage_at": "torch._C:_construct_storage_from_data_pointer",
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "sleep_on_gpu": "torch.cuda:_sleep",
    # The public forms of these four own their autograd, and give no `lse` to carry between backends.
    "aten_flash_forward": "torch:ops.aten._flash_attention_forward.default",
    "aten_flash_backward": "torch:ops.aten._flash_attention_backward.default",
    "flash_forward": "flash_attn.cute.interface:_flash_attn_fwd",
    "flash_backward": "flash_attn.cute.interface:_flash_attn_bwd",
    "FakeTensorMode": "torch._subclasses:FakeTensorMode",  # Under it, FlashAttention-4 only compiles.
    "cute_dsl": "cutlass.cutlass_dsl:BaseDSL._get_dsl",  # It holds the default architecture.
    # Each of these three has a public counterpart that takes at least twice the host time.
    "current_device": "torch._C:_cuda_getDevice",
    "current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "empty_strided_cuda": "torch._C._dynamo.guards:_empty_strided_cuda",
    # The DSL has no public form of an `if` as a context manager, nor of inline PTX without side effects.
    "ir": "cutlass._mlir.ir",
    "llvm": "cutlass._mlir.dialects.llvm",
    "scf": "cutlass._mlir.dialects.scf",
}

MODULE_CALL = torch.nn.Module._wrapped_call_impl  # `Module.__call__`, whoever has replaced that.
CONVERSION = "_apply"  # The method of a module behind `to`, `cpu` and their like.
AUTOCAST_CAST = "_cast"  # The function of `torch.amp.autocast_mode` that some norms call.
DYNAMO = "torch._dynamo."  # The package that holds the wrappers of torch.compile.
# The modules whose frames lie between a call of a tensor's method and its `__torch_function__`.
FUNCTION_RELAYS = ("torch.overrides", "torch._tensor", "torch.utils._device")


def __getattr__(name: str) -> Any:
    if name not in PRIVATE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(PRIVATE_NAMES[name])


def has_dual_level() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def has_function_modes() -> bool:
    """Beside the one that sets a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(each).__module__ != "torch.utils._device" for each in modes)


def caches_parametrisations() -> bool:
    return bool(torch.nn.utils.parametrize._cache_enabled)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call this when it has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def count_collectives() -> float:
    """Those that this process has started so far. NaN, which equals no count, if a backend does not say."""
    if not has_ranks():
        return 0
    groups: list[Any] = [each for each in torch.distributed.distributed_c10d._world.pg_map if each.size() > 1]
    try:
        return sum(each._get_sequence_number_for_group() for each in groups)
    except RuntimeError:
        return math.nan


def is_dynamo_watching() -> bool:
    """Also between the graphs of a compiled function, where the frames that are called would be compiled."""
    return bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def is_compiled(module: torch.nn.Module) -> bool:
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def is_bare(module: torch.nn.Module) -> bool:
    """With no hook, and nothing compiled or bound in place of its forward."""
    own = module.__dict__
    is_replaced = "forward" in own or own.get("_compiled_call_impl") is not None
    return not (is_replaced or has_own_hooks(module))


def schema_of(op: Any) -> Any:
    return op._schema


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place that autograd sees."""
    return tensor._version


def saved_tensors_hooks() -> Any:
    """The pair that is in force, as inside a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def empty_wrapper(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device, **layout: Any) -> Any:
    """An instance of a subclass of Tensor that has no memory, and so sees every operation on it."""
    wrapper = torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device, **layout)
    if not torch.compiler.is_compiling():
        torch._C._set_throw_on_mutable_data_ptr(wrapper)  # C++ code would otherwise follow a null pointer.
    return wrapper


def constant_when_compiled(function: Function) -> Function:
    """torch.compile calls it while it traces. The public decorator imports the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def bare_apply(function: Any) -> Callable[..., Any]:
    """`Function.apply` without its microseconds of handling for `torch.func`."""
    return super(torch.autograd.Function, function).apply


def registered_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that a call of the module would run, in either pass."""
    hooks: list[Any] = []
    for each in (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
        modules._global_forward_pre_hooks,
        modules._global_forward_hooks,
        modules._global_backward_pre_hooks,
        modules._global_backward_hooks,
    ):
        if each:
            hooks += each.values()
    return hooks


def has_own_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        modules._global_forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_pre_hooks
        or modules._global_backward_hooks
    )


def submodules(module: torch.nn.Module) -> dict[str, Any]:
    """By name. Reading one as an attribute takes twenty times as long."""
    return module._modules


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """By name. Reading a parametrised one as an attribute would compute it."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def weight_and_bias(layer: torch.nn.Linear) -> tuple[Any, Any]:
    """As fast, unless they are not registered as parameters."""
    parameters = layer._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def accumulation_hooks(parameter: torch.Tensor) -> dict[int, Any]:
    """Those of `register_post_accumulate_grad_hook`."""
    hooks = parameter._post_accumulate_grad_hooks
    return {} if hooks is None else hooks


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    """Of either kind that a tensor takes."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    scope = vars(sys.modules[torch.optim.Optimizer.__module__])
    shared = scope["_global_optimizer_pre_hooks"] or scope["_global_optimizer_post_hooks"]
    return bool(shared or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Whether as many others have these classes, dtypes, devices, sizes and strides. It holds no tensor."""
    return __getattr__("TensorGuards")(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_replica(module: torch.nn.Module) -> bool:
    """Whether this is one of the copies that DataParallel runs."""
    return getattr(module, "_is_replica", False)


def is_fsdp1(kind: type) -> bool:
    """Whether it is the wrapper of the first FSDP."""
    return kind.__module__.startswith("torch.distributed.fsdp.fully_sharded")


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Whether either FSDP gathers its parameters, and so frees them again."""
    return getattr(module, "_is_fsdp_managed_module", False)


def tensor_memory_allocator() -> Any:
    """The class, which CuTe DSL 4.9 has moved."""
    package = "cutlass.memory" if importlib.util.find_spec("cutlass.memory") else "cutlass.utils"
    return pkgutil.resolve_name(f"{package}:TmemAllocator")


def set_host_cpu(compiled: Any, cpu: str) -> None:
    """Choose the CPU that a kernel's host code is exported for. Only CuTe DSL 4.9 takes `host_cpu`."""
    ir = __getattr__("ir")
    with compiled.ir_module.context:
        for each in compiled.ir_module.body.operations:
            if each.operation.name == "llvm.func":
                each.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                each.attributes["target_features"] = ir.Attribute.parse("#llvm.target_features<[]>")
