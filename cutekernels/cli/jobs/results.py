"""What is measured of a job, and whether a contender trained as stock did."""

from typing import NotRequired, TypedDict

TOKENS_BOUND = 0.02  # TRL counts the few tokens that pad a packed row.
LOSS_BOUND = 0.01  # Of stock's loss, or of 1 if that is larger.
NORM_BOUND, RANDOM_NORM_BOUND = 0.03, 0.15  # Of stock's first gradient norm.


class Profile(TypedDict):
    """Milliseconds for each step."""

    kinds: dict[str, float]  # With the idle time, they add up to the step.
    kernels: dict[str, float]  # The longest, by name.
    passes: NotRequired[list[tuple[float, float]]]  # For each pass: the GPU's busy time, and all its time.


class JobResult(TypedDict, total=False):
    job: str
    contender: str
    layers: int
    trl: str
    tokens_per_second: float
    gibibytes: float
    first_step_seconds: float
    seconds: list[float]  # These four have an item for each step, the settling ones included.
    tokens: list[int]
    losses: list[float]
    gradient_norms: list[float]
    random_adapters: bool  # Whether dropout or another start makes its gradients differ from any other run's.
    profile: Profile | str  # An error's text, if the profiler failed.
    profiled_tokens: float  # For each step under the profiler.
    summary: str  # This and the next four are for ours.
    recomputed: int  # Calls of layers, in the timed steps.
    replayed: int  # Passes, in the timed steps.
    graph_gibibytes: float  # What the graphs held after them. The peak leaves that out, but for a capture.
    largest_pass: int  # The most tokens that the decoder computed for one batch.
    error: str


def disagreement(entry: JobResult, stock: JobResult) -> str | None:
    """Over the steps that both took."""
    tokens, stock_tokens = map(sum, zip(*zip(entry["tokens"], stock["tokens"], strict=False), strict=True))
    if abs(tokens - stock_tokens) > TOKENS_BOUND * stock_tokens:
        return "other batches"
    for step, (found, wanted) in enumerate(zip(entry["losses"], stock["losses"], strict=False), 1):
        if not abs(found - wanted) <= LOSS_BOUND * max(abs(wanted), 1):
            return f"loss {found:.3f} against {wanted:.3f} at step {step}"
    found, wanted = entry["gradient_norms"][0], stock["gradient_norms"][0]
    bound = RANDOM_NORM_BOUND if entry["random_adapters"] else NORM_BOUND
    if not abs(found - wanted) <= bound * wanted:
        return f"first gradient norm {found:.3g} against {wanted:.3g}"
    return None
