"""Fine-tune a pretrained model on real text with TRL, stock and patched, and compare the losses."""

import argparse
import importlib.util
import sys
import tempfile
from pydoc_data.topics import topics

import torch

import cutekernels as ck
from bench import report
from cutekernels.cli.jobs.results import LOSS_BOUND
from cutekernels.cli.reports import device

_BATCH, _LONGEST, _FEWEST_WORDS = 4, 128, 20
_FULL_RATE, _LORA_RATE = 1e-4, 1e-3
_ROWS = 5


def paragraphs() -> list[str]:
    """Of Python's language reference, which its standard library holds."""
    found = (each.split() for topic in topics.values() for each in topic.split("\n\n"))
    return list(dict.fromkeys(" ".join(words) for words in found if len(words) >= _FEWEST_WORDS))


def train(name: str, steps: int, rank: int | None, is_patched: bool) -> list[float]:
    """Each step's loss. Adapters have no dropout, since the two runs would draw different masks."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback
    from trl import SFTConfig, SFTTrainer

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            use_cpu=device() == "cpu",
            bf16=True,
            max_steps=steps,
            max_length=_LONGEST,
            per_device_train_batch_size=_BATCH,
            learning_rate=_LORA_RATE if rank else _FULL_RATE,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        adapters = LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None
        text = Dataset.from_dict({"text": paragraphs()})
        trainer = SFTTrainer(name, settings, train_dataset=text, peft_config=adapters)
        trainer.remove_callback(PrinterCallback)
        with ck.use_backend("nvidia-cutedsl" if device() == "cuda" else "torch", strict=True):
            if is_patched:
                print(ck.patch(trainer), file=sys.stderr)
            trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.pretrained", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=50, help="default: %(default)s")
    parser.add_argument("--lora", type=int, metavar="RANK", help="default: all weights train")
    args = parser.parse_args(argv)
    for flag in ("steps", "lora"):
        if (value := getattr(args, flag)) is not None and value < 1:
            parser.error(f"--{flag} must be at least 1; got {value}")
    if not all(map(importlib.util.find_spec, ("trl", "peft"))):
        parser.error("the benchmark needs TRL and PEFT: pip install trl peft")

    stock, patched = (torch.tensor(train(args.model, args.steps, args.lora, each)) for each in (False, True))
    gaps = (patched / stock - 1).abs()
    table = report.table("steps", "stock's mean loss", "patched", "largest gap in a step")
    for span in torch.arange(args.steps).chunk(_ROWS):
        means = (f"{each[span].mean():.4f}" for each in (stock, patched))
        table.add_row(f"{span[0] + 1} to {span[-1] + 1}", *means, f"{gaps[span].max():.2%}")
    report.terminal().print(str(ck.summary()), table, sep="\n")
    return int(not gaps.max() <= LOSS_BOUND)


if __name__ == "__main__":
    sys.exit(main())
