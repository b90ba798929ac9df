"""Each Python process under `cutekernels run` starts with this, also one that a launcher starts.

It waits for the script to import `Trainer`. It imports no library, as a script may set their variables first.
"""

import atexit
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

# JSON. `patch` has its keywords, and `pid` is the first process. `unpatched` is an empty file, which any
# process that patches a trainer deletes, so a run that is killed after that leaves nothing behind.
SETTINGS = "CUTEKERNELS_RUN"
_TRAINER = "transformers.trainer"


class _Finder:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != _TRAINER:
            return None
        others = (each.find_spec(name, path, target) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, others), None)
        if spec:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute: Any, module: ModuleType) -> None:
        execute(module)
        stock, settings = module.Trainer.train, self._settings

        @functools.wraps(stock)
        def train(trainer: object, *args: object, **kwargs: object) -> object:
            unedited = importlib.import_module("cutekernels.cli.unedited")
            return unedited.train(settings, stock, trainer, *args, **kwargs)

        module.Trainer.train = train


def _conclude(settings: dict[str, Any]) -> None:
    if os.getpid() != settings["pid"] or not os.path.exists(settings["unpatched"]):
        return
    os.remove(settings["unpatched"])
    if os.environ.get("RANK", "0") == "0":
        advice = "In a loop of your own, call cutekernels.patch(model)"
        print(
            f"cutekernels: nothing was patched, since no Trainer trained a model that it knows. {advice}.",
            file=sys.stderr,
        )


def _run_the_hidden_one() -> None:
    """Python runs only the first `sitecustomize` on its path."""
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        other = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(other)


if __name__ == "sitecustomize":
    _run_the_hidden_one()
    if SETTINGS in os.environ:
        sys.meta_path.insert(0, _Finder(given := json.loads(os.environ[SETTINGS])))
        atexit.register(_conclude, given)
