"""A job's samples: random tokens of seeded lengths, in the form that its trainer takes."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from cutekernels.cli.jobs.job import Job

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

SIGMA = 0.8
GROUP = 8  # The answers to each of GRPO's prompts.
WORDS = 4096  # Far fewer than a model has, so that it has something to learn.
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
IMAGE_TOKEN = [*_SPECIAL].index("unk_token")  # No text has it.
_ANSWERS = {"DPO": ("chosen", "rejected"), "KTO": ("completion",)}
_STEPS = 40  # The samples come in lots for this many, so that runs of different lengths start alike.


def tokenizer(job: Job) -> "PreTrainedTokenizerFast":
    """Each word is its token's number."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [*_SPECIAL.values(), *map(str, range(len(_SPECIAL), _words(job)))]
    by_word = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, _SPECIAL["unk_token"]))
    by_word.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=by_word, **_SPECIAL)


def trainer_arguments(job: Job, steps: int) -> dict[str, Any]:
    """The dataset, and for GRPO what stands in for generation and rewards. No sample comes up twice."""
    from datasets import Dataset

    random, lot = np.random.default_rng(0), job.steps(_STEPS)
    count = math.ceil(steps / lot) * lot * job.batch * job.accumulation
    if job.packed_row:
        count *= math.ceil(job.packed_row / (job.prompt + job.answer))

    def draw(median: int, count: int) -> list[list[int]]:
        spread = np.clip(random.lognormal(math.log(median), SIGMA, count).round(), 1, job.longest)
        lengths = [median] * count if job.has_fixed_lengths else spread.astype(int)
        return [random.integers(len(_SPECIAL), _words(job), length).tolist() for length in lengths]

    if job.trainer == "SFT" or not job.is_trls:
        image = [IMAGE_TOKEN] * (job.tower["image_size"] // job.tower["patch_size"]) ** 2 if job.tower else []
        asked = (image + prompt for prompt in draw(job.prompt, count))
        pairs = list(zip(asked, draw(job.answer, count), strict=True))
        labels = [[-100] * len(prompt) + answer for prompt, answer in pairs]
        inputs = [prompt + answer for prompt, answer in pairs]
        return {"train_dataset": Dataset.from_dict({"input_ids": inputs, "labels": labels})}
    if job.trainer in _ANSWERS:  # They take only text.
        medians = {"prompt": job.prompt} | dict.fromkeys(_ANSWERS[job.trainer], job.answer)
        columns = {name: [_text(each) for each in draw(median, count)] for name, median in medians.items()}
        verdicts = {"label": (random.random(count) < 0.5).tolist()} if job.trainer == "KTO" else {}
        return {"train_dataset": Dataset.from_dict(columns | verdicts)}
    prompts = {_text(each): each for each in draw(job.prompt, math.ceil(count / GROUP))}
    answers = iter(draw(job.answer, count))

    def roll_out(texts: list[str], trainer: object) -> dict[str, object]:
        completions = [next(answers) for _ in texts]
        return {"prompt_ids": [prompts[t] for t in texts], "completion_ids": completions, "logprobs": None}

    dataset = Dataset.from_dict({"prompt": list(prompts)})
    return {"train_dataset": dataset, "rollout_func": roll_out, "reward_funcs": _reward}


def collator(job: Job, tokenizer: "PreTrainedTokenizerFast", unpads: bool) -> Callable[..., Any]:
    """For the plain trainer, which pads no labels by itself."""
    from transformers import DataCollatorForSeq2Seq, DataCollatorWithFlattening

    if unpads:
        return DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    pad = DataCollatorForSeq2Seq(tokenizer)
    return functools.partial(_with_images, pad, job.tower["image_size"]) if job.tower else pad


def _with_images(pad: Callable[..., Any], side: int, samples: list[Any]) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(samples[0]["input_ids"][-1])
    return {**pad(samples), "pixel_values": torch.randn(len(samples), 3, side, side, generator=generator)}


def _words(job: Job) -> int:
    return min(WORDS, int(job.sizes["vocab_size"]))


def _text(tokens: list[int]) -> str:
    return "".join(f" {token}" for token in tokens)


def _reward(completion_ids: list[list[int]], **others: object) -> list[float]:
    return [tokens[0] / WORDS for tokens in completion_ids]
