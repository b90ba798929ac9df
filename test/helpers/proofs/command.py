"""Takes each planted fault in turn, and then each subject."""

import argparse
import collections
import re
import tempfile
import time
from pathlib import Path

from proofs.faults import FAULTS, SAMPLES, sample
from proofs.subjects import subjects
from proofs.verifier import FAILED, OUTCOMES, PROVED, Verdict, verify

CAUGHT, MISSED, LEFT_OUT = "caught", "MISSED", "left out"
# The verifier has never finished these, so they are tried only if a pattern asks for them.
_TOO_SLOW = "delta_rule.solve", "delta_rule.gradients"


def main(arguments):
    """The status is 0 only if each subject that was tried was proved, and each fault was caught."""
    options, start = _parser().parse_args(arguments), time.monotonic()
    counts, verdicts = collections.Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name, verdict in _verdicts(options, options.keep or Path(scratch)):
            line = f"{verdict.outcome:<10} {verdict.seconds:4.0f} s  {name}" + " (cached)" * verdict.is_cached
            print(line + f"\n    {verdict.evidence}" * bool(verdict.evidence), flush=True)
            counts[verdict.outcome] += 1
            verdicts.append(verdict)
    print("Launches:", ", ".join(f"{counts[each]} {each.lower()}" for each in (*OUTCOMES, LEFT_OUT)))
    print("Planted faults:", ", ".join(f"{counts[each]} {each.lower()}" for each in (CAUGHT, MISSED)))
    print("Not tried: Hopper's GEMM and its chunk kernels with `wgmma`, which the verifier cannot read")
    cached, seconds = [each.seconds for each in verdicts if each.is_cached], time.monotonic() - start
    print(f"Time: {seconds:.0f} s, and {sum(cached):.0f} s in earlier runs for {len(cached)} cached verdicts")
    return int(not counts or bool(counts.keys() - {PROVED, CAUGHT, LEFT_OUT}))


def _verdicts(options, folder):
    def planted(name):
        return verify(sample(FAULTS[name].sample), folder / name, options.seconds, FAULTS[name].plant)

    if options.plant:
        yield options.plant, planted(options.plant)
        return
    for name in filter(options.only.search, FAULTS):
        if (verdict := planted(name)).outcome == FAILED:
            yield name, verdict._replace(outcome=CAUGHT, evidence="")
        else:
            yield name, verdict._replace(outcome=MISSED, evidence=f"{verdict.outcome} {verdict.evidence}")
    controls = {f"{kind}-without-a-fault": sample(kind) for kind in SAMPLES}
    for name, call in (controls | subjects()).items():
        if name in _TOO_SLOW and not options.only.pattern:
            yield name, Verdict(LEFT_OUT, "Not proved: it times out.", 0)
        elif options.only.search(name):
            yield name, verify(call, folder / name, options.seconds)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m proofs")
    parser.add_argument("only", nargs="?", default="", type=re.compile, help="a pattern of the names to take")
    parser.add_argument("--seconds", type=float, default=900, help="the limit for each; 900 by default")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for each one's PTX, launch and report")
    parser.add_argument("--plant", choices=FAULTS, help="try to prove only a kernel that has this fault")
    return parser
