"""Qualify, inspect and tune cutekernels on this machine."""

import json
import sys
from collections.abc import Sequence

import cutekernels
from cutekernels.cli import check, compile, doctor, explain, tune
from cutekernels.cli.arguments import Parser, UsageError
from cutekernels.cli.reports import CommandError, Outcome, heading, show
from cutekernels.dispatch.choice import read_environment
from cutekernels.engines.blas.scaled import PrecisionError

# Each has `declare(parser)` and `run(args) -> Outcome`, and its docstring is its help.
COMMANDS = {"doctor": doctor, "check": check, "explain": explain, "compile": compile, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    """0 for a pass, 1 for a failure, and 2 for a mistake in the arguments."""
    parser = Parser(prog="cutekernels", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {cutekernels.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar=f"{{{','.join(COMMANDS)}}}")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.declare(command)
        command.add_argument("--json", action="store_true", help="print a JSON report instead")
    try:
        args = parser.parse_args(argv)
        if args.command != "doctor" and (problems := read_environment()[1]):
            raise UsageError(problems[0])
        outcome = COMMANDS[args.command].run(args)
    except (UsageError, PrecisionError) as error:
        print(f"cutekernels: {error}", file=sys.stderr)
        return 2
    except CommandError as error:
        outcome = Outcome(False, str(error), {})
    except KeyboardInterrupt:
        print("cutekernels: interrupted", file=sys.stderr)
        return 130

    if args.json:
        verdict = {"passed": outcome.passed, "verdict": outcome.verdict}
        print(json.dumps(heading(args.command) | verdict | outcome.facts, indent=1))
    else:
        show(outcome)
    return int(not outcome.passed)
