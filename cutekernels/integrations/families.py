"""The model families of transformers that `patch` knows."""

from typing import NamedTuple


class NormStyle(NamedTuple):
    eps: str  # The attribute that holds it.
    offset: float
    casting_mode: str


LLAMA_NORM = NormStyle("variance_epsilon", 0.0, "llama")
GEMMA_NORM = NormStyle("eps", 1.0, "gemma")


class Family(NamedTuple):
    prefix: str  # Of its classes' names.
    norm: NormStyle = LLAMA_NORM
    language_models: tuple[str, ...] = ("ForCausalLM",)


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "gemma2": Family("Gemma2", GEMMA_NORM),
    "gemma3": Family("Gemma3", GEMMA_NORM, ("ForCausalLM", "ForConditionalGeneration")),
    "phi3": Family("Phi3"),
}

_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}


def place_of(kind: type) -> tuple[Family, str] | None:
    """The family of a class or of its nearest base, and the rest of that one's name, such as "MLP"."""
    for base in kind.__mro__:
        if (family := _BY_MODULE.get(base.__module__)) and base.__name__.startswith(family.prefix):
            return family, base.__name__.removeprefix(family.prefix)
    return None
