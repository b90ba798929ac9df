"""Run a training script as it is, and patch each Trainer as it starts to train."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from typing import NoReturn

from cutekernels.cli import arguments
from cutekernels.cli.arguments import UsageError
from cutekernels.cli.startup import sitecustomize
from cutekernels.core.precision import PRECISIONS
from cutekernels.dispatch.choice import AUTO, CHAIN
from cutekernels.integrations.memory import policy


def declare(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument("--backend", type=_backend, help=f"{', '.join((AUTO, *CHAIN))}")
    parser.add_argument("--strict", action="store_true", help="a fallback is an error")
    parser.add_argument("--precision", type=str.lower, choices=PRECISIONS, help="of the projections")
    parser.add_argument("--memory", type=_memory, help=f"{', '.join(policy.NAMES)}, or a limit in GiB")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="a file, or a command such as trl"
    )


def run(args: argparse.Namespace) -> NoReturn:
    """The script takes this process's place, so its signals and its exit status are its own."""
    command = _command(args.words[args.words[:1] == ["--"] :], args.is_module)
    options = {name: value for name in ("precision", "memory") if (value := getattr(args, name)) is not None}
    _, unpatched = tempfile.mkstemp(prefix="cutekernels-")
    settings = {"patch": options, "pid": os.getpid(), "unpatched": unpatched}
    paths = os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")
    variables = {
        sitecustomize.SETTINGS: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    variables |= {"CUTEKERNELS_BACKEND": args.backend} if args.backend else {}
    variables |= {"CUTEKERNELS_STRICT": "1"} if args.strict else {}
    try:
        os.execve(command[0], command, os.environ | variables)
    except OSError as error:
        os.remove(unpatched)
        raise UsageError(f"argument SCRIPT: cannot run {command[0]!r}: {error.strerror}") from None


def _command(words: list[str], is_module: bool) -> list[str]:
    if not words:
        raise UsageError("the following arguments are required: SCRIPT, or -m MODULE")
    if is_module:
        return [sys.executable, "-m", *words]
    is_program = os.access(words[0], os.X_OK) and not words[0].endswith(".py")
    if os.path.isfile(words[0]):
        return words if is_program else [sys.executable, *words]
    beside_python = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if program := shutil.which(words[0], path=beside_python):
        return [program, *words[1:]]
    raise UsageError(f"argument SCRIPT: there is no file or command {words[0]!r}")


def _backend(text: str) -> str:
    return AUTO if text.lower() == AUTO else arguments.backend(text)


def _memory(text: str) -> policy.Policy:
    plain = text.strip().lower()
    try:
        return policy.check_policy(plain if plain in policy.NAMES else float(plain.removesuffix("gib")))
    except ValueError:
        wanted = f"{', '.join(policy.NAMES)}, or a limit in GiB such as 22.5"
        raise argparse.ArgumentTypeError(f"must be {wanted}; got {text!r}") from None
