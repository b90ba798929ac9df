"""Time real fine-tuning jobs through TRL's trainers: patched, stock, and under each peer."""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from bench import report, stored
from bench.jobs.contenders import CONTENDERS
from bench.jobs.results import key_of, show, slower_than_stock
from bench.jobs.table import ALL_JOBS, FRESH_JOBS, JOBS, cut_to
from cutekernels._versions import installed_version
from cutekernels.cli.jobs import training
from cutekernels.cli.jobs.job import Job
from cutekernels.cli.jobs.results import JobResult
from cutekernels.cli.processes import Run, measure_apart

_AT_ONCE = 9  # Entries that warm up together, on one GPU.
_LIBRARIES = ("transformers", "trl", "peft", "flash-attn-4", "fla-core", "unsloth", "bitsandbytes")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.jobs", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--job", nargs="+", choices=ALL_JOBS, help="default: all but the fresh ones")
    which.add_argument("--fresh", action="store_true", help="the jobs that nothing is tuned to")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="default: all that are installed")
    parser.add_argument("--steps", type=int, default=20, help="timed ones; default: %(default)s")
    parser.add_argument("--settle", type=int, default=10, help="steps before those; default: %(default)s")
    parser.add_argument("--layers", type=int, help="cut each model to this many, for a short look")
    parser.add_argument("--nf4", action="store_true", help="QLoRA: load the LoRA jobs' bases in NF4")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for a run; default: %(default)s")
    parser.add_argument("--add", action="store_true", help="keep the other results that --json holds")
    report.declare_files(parser, "jobs.json")
    args = parser.parse_args(argv)
    if args.show:
        stored.use_or_exit(parser, args.show, "jobs", show)
        return 0

    for flag in ("steps", "settle", "layers", "timeout"):
        if (value := getattr(args, flag)) is not None and value < 1:
            parser.error(f"--{flag} must be at least 1; got {value}")
    if not all(map(importlib.util.find_spec, ("trl", "peft"))):
        parser.error("the benchmark needs TRL and PEFT: pip install trl peft")
    jobs = {
        name: cut_to(ALL_JOBS[name], args.layers) for name in args.job or (FRESH_JOBS if args.fresh else JOBS)
    }
    if args.nf4:
        if full := [name for name in args.job or () if not _can_be_in_nf4(jobs[name])]:
            parser.error(f"--nf4 is for jobs with LoRA on text; got {', '.join(full)}")
        if not importlib.util.find_spec("bitsandbytes"):
            parser.error("--nf4 needs bitsandbytes: pip install bitsandbytes")
        jobs = {f"{name}-nf4": job._replace(in_nf4=True) for name, job in jobs.items() if _can_be_in_nf4(job)}
    installed = [name for name, each in CONTENDERS.items() if each.is_installed]
    if missing := set(args.only or ()) - set(installed):
        parser.error(f"--only names what is not installed: {', '.join(sorted(missing))}")
    report.check_destination(parser, args.json)
    entries = stored.use_or_exit(parser, args.json, "jobs", _by_key) if args.add else {}
    report.check_gpu(parser)

    results, has_failed = report.describe_run(args.steps), False
    results["jobs"] = [*entries.values()]
    results["versions"] |= {name: version for name in _LIBRARIES if (version := installed_version(name))}
    names = list(dict.fromkeys(args.only or installed))
    for entry in race(jobs, names, "cuda", args.settle, args.steps, args.timeout):
        entries[key_of(entry)] = entry
        results["jobs"] = list(entries.values())
        report.save(results, args.json)
        outcome = entry.get("error") or f"{entry['tokens_per_second']:,.0f} tokens a second"
        print(f"{entry['job']}, {entry['contender']}: {outcome}", file=sys.stderr)
        has_failed |= "error" in entry and CONTENDERS[entry["contender"]].is_ours
    show(results)
    return int(has_failed or bool(slower_than_stock([*entries.values()])))


def race(
    jobs: Mapping[str, Job], names: Sequence[str], device: str, settling: int, timed: int, seconds: float
) -> Iterator[JobResult]:
    """A job's contenders follow each other, so that they meet the machine in the same state."""
    entries = [
        (title, job, name) for title, job in jobs.items() for name in names if CONTENDERS[name].enters(job)
    ]
    for some in (entries[start : start + _AT_ONCE] for start in range(0, len(entries), _AT_ONCE)):
        # All layers have the same kernels, and all entries share the GPU's memory.
        warm_ups = [
            [partial(training.warm_up, CONTENDERS[name], cut_to(job, 2), device)] for _, job, name in some
        ]
        runs = [
            Run(
                partial(training.load_libraries, CONTENDERS[name], job),
                partial(training.measure, CONTENDERS[name], job, device, settling, timed),
            )
            for _, job, name in some
        ]
        for (title, job, name), found in zip(some, measure_apart(warm_ups, runs, seconds), strict=True):
            facts = JobResult(job=title, contender=name, layers=int(job.sizes["num_hidden_layers"]))
            yield facts | (JobResult(error=found) if isinstance(found, str) else found)


def _can_be_in_nf4(job: Job) -> bool:
    return bool(job.lora) and not job.tower


def _by_key(results: stored.Report) -> dict[tuple[str, int, str], JobResult]:
    return {key_of(entry): entry for entry in results["jobs"]}


if __name__ == "__main__":
    sys.exit(main())
