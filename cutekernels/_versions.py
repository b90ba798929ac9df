"""The versions of all that a result may depend on."""

import importlib.metadata
import platform

import torch

_PACKAGES = ("triton", "nvidia-cutlass-dsl", "apache-tvm-ffi", "cuda-bindings")


def versions_beneath() -> dict[str, str | None]:
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch-cuda": torch.version.cuda,
        "driver-cuda": _driver_cuda(),
        **{name: installed_version(name) for name in _PACKAGES},
    }


def installed_version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def _driver_cuda() -> str | None:
    """The newest CUDA that the driver runs."""
    try:
        from cuda.bindings import driver

        _, version = driver.cuDriverGetVersion()
    except Exception:  # Without a driver, the bindings raise whatever their loader does.
        return None
    return f"{version // 1000}.{version % 1000 // 10}" if version else None
