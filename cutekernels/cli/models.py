"""Models of transformers, built from their configs alone, for the commands that take `--model`."""

import argparse
import contextlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from cutekernels._terminal import in_one_line
from cutekernels.cli.arguments import UsageError, count
from cutekernels.cli.reports import CommandError
from cutekernels.integrations.report import PatchReport
from cutekernels.testing.cases import Shape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

FEWEST_LAYERS, MOST_LAYERS = 2, 8
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth")


def declare(parser: argparse.ArgumentParser, has_lora: bool = True, is_required: bool = False) -> None:
    meaning = "a transformers model, of which only the config is read"
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", required=is_required, help=meaning)
    if has_lora:
        parser.add_argument("--lora", type=count, metavar="RANK", help="adapters on --model's linear layers")
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the code that --model comes with"
    )


def is_given(args: argparse.Namespace) -> bool:
    if args.model is None and args.lora:
        raise UsageError("argument --lora: needs --model")
    return args.model is not None


def read_arguments(
    args: argparse.Namespace, tokens: tuple[int, int]
) -> tuple["PreTrainedConfig", torch.dtype, Shape]:
    """The config, the dtype and the shape of the batch, which is `tokens` by default."""
    for flag in ("op", "option", "all"):
        if getattr(args, flag, None):
            raise UsageError(f"argument --{flag}: cannot be given with --model")
    (dtype, *other_dtypes), (shape, *other_shapes) = args.dtype or [torch.bfloat16], args.shape or [tokens]
    if other_dtypes:
        raise UsageError("argument --dtype: with --model, give one")
    if other_shapes or len(shape) != 2 or shape[1] < 2:
        raise UsageError(
            "argument --shape: with --model, give one batch of 2 tokens or more in a row, as 4x2048"
        )
    return read_config(args), dtype, shape


def read_config(args: argparse.Namespace) -> "PreTrainedConfig":
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("argument --model: needs transformers; pip install 'cutekernels[transformers]'")
    import transformers

    name = Path(args.model).expanduser() if args.model.startswith("~") else args.model
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code)
    except Exception as error:  # Its validators have classes of their own.
        has_code = "trust_remote_code" in str(error)
        cause = "it comes with code, which --trust-remote-code would run" if has_code else in_one_line(error)
        raise UsageError(f"argument --model: cannot read the config of {args.model!r}: {cause}") from None


def build(
    config: "PreTrainedConfig", dtype: torch.dtype, device: str, trust_remote_code: bool = False
) -> "PreTrainedModel":
    """With random weights, and with its vision tower if it has one."""
    import transformers

    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs
    auto = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    try:
        with torch.device(device):
            return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code).train()
    except Exception as error:  # Code that we do not know can raise anything.
        raise UsageError(
            f"argument --model: cannot build it as a language model: {in_one_line(error)}"
        ) from error


def with_lora(model: "PreTrainedModel", rank: int, dropout: float = 0.0) -> "PreTrainedModel":
    """On all its linear layers but the head."""
    if importlib.util.find_spec("peft") is None:
        raise UsageError("argument --lora: needs PEFT; pip install peft")
    import peft

    with running():
        config = peft.LoraConfig(r=rank, lora_dropout=dropout, target_modules="all-linear")
        return peft.get_peft_model(model, config).get_base_model()


@contextlib.contextmanager
def running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Code that we do not know can raise anything.
        raise CommandError(f"the model does not run on random tokens: {in_one_line(error)}") from error


def facts_of(report: PatchReport) -> dict[str, object]:
    """For a command's JSON report."""
    return {
        "applied": [each._asdict() for each in report.applied],
        "skipped": [each._asdict() for each in report.skipped],
        "notes": report.notes,
    }


def random_batch(config: "PreTrainedConfig", shape: Shape, device: str) -> dict[str, Any]:
    """Of text alone. Its tokens stay clear of the vocabulary's ends, where the special ones are."""
    classes, generator = config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    tokens = torch.randint(classes // 8, classes - classes // 4, shape, generator=generator).to(device)
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


def shortened(config: "PreTrainedConfig") -> "PreTrainedConfig":
    with running():
        return type(config).from_dict(with_few_layers(config.to_dict()))


def with_few_layers(settings: dict[str, Any]) -> dict[str, Any]:
    """A config's settings, for its first layers: as few as have every kind of layer among them."""
    settings = {name: with_few_layers(v) if isinstance(v, dict) else v for name, v in settings.items()}
    count = next((settings[name] for name in _LAYER_COUNTS if type(settings.get(name)) is int), 0)
    if count <= FEWEST_LAYERS:
        return settings
    lists = {name: value for name, value in settings.items() if isinstance(value, (list, tuple))}
    by_layer = {name: value for name, value in lists.items() if len(value) == count and "section" not in name}
    endings = "layers", "indices", "indexes", "idxs", "layer_ids"
    indices = {name: v for name, v in lists.items() if name not in by_layer and name.endswith(endings)}
    firsts = [value.index(kind) for value in by_layer.values() for kind in value]
    firsts += [min(value) for value in indices.values() if value and isinstance(value[0], int)]
    firsts += [settings.get(name) or 0 for name in ("first_k_dense_replace", "attn_layer_offset")]
    firsts += [len(settings.get("block_types") or ()) - 1]  # A pattern that repeats.
    kept = min(max(FEWEST_LAYERS, max(firsts) + 1), MOST_LAYERS, count)
    settings |= {name: kept for name in _LAYER_COUNTS if settings.get(name) == count}
    settings |= {name: value[:kept] for name, value in by_layer.items()}
    settings |= {name: [i for i in v if not isinstance(i, int) or i < kept] for name, v in indices.items()}
    if overrides := settings.get("per_layer_config"):
        settings["per_layer_config"] = {layer: each for layer, each in overrides.items() if int(layer) < kept}
    return settings | ({"num_kv_shared_layers": 0} if settings.get("num_kv_shared_layers") else {})
