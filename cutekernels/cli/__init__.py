"""Train on cutekernels with no edit to a script; and qualify, inspect and tune it on this machine."""

import json
import sys
from collections.abc import Sequence

import cutekernels
from cutekernels.cli import bench, check, compile, doctor, explain, run, tune
from cutekernels.cli.arguments import Parser, UsageError
from cutekernels.cli.reports import CommandError, Outcome, heading, show
from cutekernels.dispatch.choice import read_environment
from cutekernels.engines.blas.scaled import PrecisionError

# Each has `declare(parser)` and `run(args) -> Outcome`, and its docstring is its help.
COMMANDS = {
    each.__name__.rpartition(".")[2]: each for each in (run, bench, doctor, check, explain, compile, tune)
}


def main(argv: Sequence[str] | None = None) -> int:
    """0 for a pass, 1 for a failure, and 2 for a mistake in the arguments."""
    parser = Parser(prog="cutekernels", description=__doc__)
    parser.add_argument("--version", action="version", version=f"%(prog)s {cutekernels.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar=f"{{{','.join(COMMANDS)}}}")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.declare(command)
        if module is not run:  # Its output is the script's.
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
