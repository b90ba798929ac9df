"""Always-on counts of calls, in constant memory."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch.compiler import is_dynamo_compiling

from cutekernels.dispatch import signal
from cutekernels.dispatch.caller import caller, in_module
from cutekernels.dispatch.explain import rehearsal
from cutekernels.dispatch.records import Call, Reason
from cutekernels.dispatch.tables import Footnotes, Tabular

_MEANINGS = {
    Reason.DEVICE: "the tensors are not on an NVIDIA GPU",
    Reason.DTYPE: "the kernels do not take this dtype",
    Reason.ARCHITECTURE: "the backend does not support this GPU",
    Reason.NOT_INSTALLED: "the backend's compiler or library cannot be imported",
    Reason.OPTION: "the kernel lacks an option of the call",
    Reason.SHAPE: "the shape is beyond a limit of the kernel",
    Reason.LAYOUT: "the kernel cannot address the strides",
}


class Path(NamedTuple):
    op: str
    phase: str
    backend: str
    reason: Reason | None


class LostFusion(NamedTuple):
    """An op that a patched module stepped aside from, to call its parts as the stock model does."""

    op: str
    module: str | None
    reason: str


class Tokens(NamedTuple):
    """What the unpadded passes have computed, and what they have left out."""

    passes: int = 0
    computed: int = 0
    padding: int = 0
    shared: int = 0  # Tokens of a prefix that another row has too.


class Layers(NamedTuple):
    """What `memory` did with the calls of checkpointed layers."""

    checkpointed: int = 0
    recomputed: int = 0
    with_attention_kept: int = 0  # Of those that were recomputed.
    offloaded: int = 0  # Those whose input waited on the host.


class Passes(NamedTuple):
    """What `graphs` did with the passes of decoders."""

    replayed: int = 0
    captures: int = 0
    tokens: int = 0  # Of the replayed passes.
    spare: int = 0  # The tokens that filled up their buckets.


@dataclasses.dataclass(slots=True)
class Counter:
    calls: int = 0


_counters: dict[Path, Counter] = {}
_matmuls: set[str] = set()  # The names of the tasks that are matmuls.
_caveats: dict[Path, str] = {}  # Where calls have run the plans of another architecture.
lost_fusions: collections.Counter[LostFusion] = collections.Counter()
_tokens: collections.Counter[str] = collections.Counter()
_layers: collections.Counter[str] = collections.Counter()
_passes: collections.Counter[str] = collections.Counter()


def count_passes(**counts: int) -> None:
    _passes.update(counts)


def count_layers(**counts: int) -> None:
    if not rehearsal.get():
        _layers.update({name: int(count) for name, count in counts.items()})


def count_tokens(computed: int, padding: int, shared: int) -> None:
    if not rehearsal.get():
        _tokens.update(passes=1, computed=computed, padding=padding, shared=shared)


def counter_for(call: Call) -> Counter:
    path = Path(call.op, call.phase, call.backend, call.reason)
    counter = _counters.setdefault(path, Counter())
    if call.planned_for or not counter.calls:
        _caveats[path] = call.caveat
    if call.is_product:
        _matmuls.add(call.op)
    return counter


def lose_fusion(op: str, reason: str, warns: bool = True) -> None:
    """Count it, and warn once. A compiled graph can do neither, and `explain` runs nothing."""
    if is_dynamo_compiling() or rehearsal.get():
        return
    lost_fusions[LostFusion(op, caller.get(), reason)] += 1
    if warns and (op, reason) not in signal.warned:
        message = f"cutekernels does not run {op}{in_module(caller.get())}: {reason}"
        signal.warn((op, reason), message, UserWarning)


class Summary(Tabular, Mapping[Path, int]):
    """The number of calls for each `(op, phase, backend, reason)`. A native call's reason is None.

    `lost` holds the number of times that each fusion stepped aside, by `(op, module, reason)`. `tokens` has
    the counts of `unpad`, `layers` those of `memory`, and `passes` those of `graphs`.
    """

    columns = ("op", "forward", "backward", "path")

    def __init__(self, counts: Mapping[Path, int], lost: Mapping[LostFusion, int] | None = None) -> None:
        self._counts, self._caveats, self.lost = dict(counts), dict(_caveats), dict(lost or {})
        self.tokens, self.layers, self.passes = Tokens(**_tokens), Layers(**_layers), Passes(**_passes)

    def __getitem__(self, path: Path) -> int:
        return self._counts[path]

    def __iter__(self) -> Iterator[Path]:
        return iter(self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def _rows(self, notes: Footnotes) -> Iterator[tuple[str, ...]]:
        ways = dict.fromkeys((path.op, path.backend, path.reason) for path in self)
        for op, backend, reason in sorted(ways, key=lambda way: way[0]):
            paths = [Path(op, phase, backend, reason) for phase in ("forward", "backward")]
            if reason:
                note = notes.mark(f"fallback ({reason}): {_MEANINGS[reason]}")
                how = f"{backend.removeprefix('nvidia-')} fallback {note}"
            elif caveat := max(self._caveats.get(path, "") for path in paths):
                how = f"{backend} {notes.mark(f'native{caveat}')}"
            else:
                how = f"{backend} {'matrix product' if op in _matmuls else 'native'}"
            yield op, *(f"{self[path]:,}" if path in self else "-" for path in paths), how
        yield from self._decoder_rows(notes)
        for op, why in dict.fromkeys((each.op, each.reason) for each in self.lost):
            first, *others = alike = [each for each in self.lost if (each.op, each.reason) == (op, why)]
            where = in_module(first.module) + (f" and {len(others)} more" if others else "")
            count = sum(self.lost[each] for each in alike)
            yield op, f"{count:,}", "-", f"fusion lost {notes.mark(f'lost{where}: {why}')}"

    def _decoder_rows(self, notes: Footnotes) -> Iterator[tuple[str, ...]]:
        passes, computed, padding, shared = self.tokens
        if passes:
            note = notes.mark(
                f"{computed:,} tokens computed; left out: {padding:,} of padding, {shared:,} shared"
            )
            yield (
                "unpad",
                f"{passes:,}",
                "-",
                f"{(padding + shared) / sum(self.tokens[1:]):.0%} left out {note}",
            )
        checkpointed, recomputed, with_attention_kept, offloaded = self.layers
        if checkpointed:
            note = notes.mark(
                f"{with_attention_kept:,} recomputed layers had kept attention's output; "
                f"{offloaded:,} inputs waited on the host"
            )
            yield "memory", f"{checkpointed:,}", "-", f"{recomputed:,} recomputed {note}"
        replayed, captures, tokens, spare = self.passes
        if replayed:
            note = notes.mark(f"{captures:,} captures; {spare:,} spare tokens beside {tokens:,} real ones")
            yield "graphs", f"{replayed:,}", "-", f"replayed {note}"


def summary() -> Summary:
    """A snapshot of the counts since the process started, or since `reset_summary`."""
    counts = {path: counter.calls for path, counter in _counters.copy().items() if counter.calls}
    return Summary(counts, +lost_fusions)


def reset_summary() -> None:
    """Zero the counts, and let each fallback and lost fusion warn once more."""
    for counter in _counters.copy().values():
        counter.calls = 0
    for each in (lost_fusions, _tokens, _layers, _passes, signal.warned):
        each.clear()
