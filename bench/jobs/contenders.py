"""How each contender loads a job's model, and what it changes in the trainer."""

import gc
import importlib
import importlib.util
import os
import sys
import tempfile
from typing import TYPE_CHECKING, Any

import torch

import cutekernels as ck
from bench import delta_rule
from bench.experts import retune_liger
from bench.jobs.table import is_hybrid
from bench.shapes import build
from cutekernels._versions import installed_version
from cutekernels.cli.jobs import contender
from cutekernels.cli.jobs.job import LOOP, Job
from cutekernels.dispatch.choice import CUTEDSL
from cutekernels.dispatch.compilers import import_problem

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerFast, Trainer

OURS, LEAST, STOCK = "cutekernels", "cutekernels-least", "stock"
BY_HAND = "-by-hand"


class Contender(contender.Contender):
    """Stock TRL. By hand, a contender has no checkpointing, and no padding where TRL can do without."""

    modules: tuple[str, ...] = ("trl",)  # It races only where these are installed.

    def __init__(self, by_hand: bool = False) -> None:
        self.by_hand = by_hand

    @property
    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.modules))

    def enters(self, job: Job) -> bool:
        return True

    def load(self, job: Job) -> None:
        """transformers uses flash-linear-attention if it finds that."""
        if "fla" not in self.modules:
            sys.modules["fla"] = None  # type: ignore[assignment]
        if self.by_hand:
            os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        import transformers

        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[job.sizes["model_type"]]]

    def unpads(self, job: Job) -> bool:
        return self.by_hand and job.can_unpad

    def settings(self, job: Job) -> dict[str, Any]:
        checkpointing = {"gradient_checkpointing": False} if self.by_hand else {}
        return checkpointing | ({"padding_free": True} if self.unpads(job) else {})

    def base(
        self, job: Job, tokenizer: "PreTrainedTokenizerFast", device: str, folder: str
    ) -> "PreTrainedModel":
        attention = _flash_attention() if self.unpads(job) and device == "cuda" else None
        if job.in_nf4:
            return _load_in_nf4(job, _save(job, tokenizer, device, folder), device, attention)
        return build(job.sizes, job.dtype, device, attention, job.tower)


class _Ours(Contender):
    is_ours = True

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = options

    def load(self, job: Job) -> None:
        super().load(job)
        import_problem(CUTEDSL)  # The quick way to import it.

    def prepare(self, job: Job, trainer: "Trainer") -> None:
        ck.set_backend(CUTEDSL if trainer.model.device.type == "cuda" else "torch", strict=True)
        ck.patch(trainer.model if job.trainer == LOOP else trainer, linear_attention=True, **self.options)


class _Liger(Contender):
    modules: tuple[str, ...] = ("liger_kernel",)

    def settings(self, job: Job) -> dict[str, Any]:
        return super().settings(job) | {"use_liger_kernel": True}

    def prepare(self, job: Job, trainer: "Trainer") -> None:
        if "num_experts" in job.sizes:
            retune_liger(job.batch * (job.prompt + job.answer))


class _LigerWithFla(_Liger):
    modules = "liger_kernel", "fla"

    def enters(self, job: Job) -> bool:
        return is_hybrid(job)

    def prepare(self, job: Job, trainer: "Trainer") -> None:
        super().prepare(job, trainer)
        delta_rule.import_fla()


class _Compiled(Contender):
    modules = ("triton",)

    def prepare(self, job: Job, trainer: "Trainer") -> None:
        from transformers import AttentionInterface

        if self.unpads(job):  # The compiler cannot trace FlashAttention-4.
            name = "flash_attention_4"
            AttentionInterface.register(name, torch.compiler.disable(AttentionInterface()[name]))
        for layer in trainer.model.get_decoder().layers:
            layer.compile()


class _Unsloth(Contender):
    modules = ("unsloth",)
    starts_adapters_as_stock = False

    def enters(self, job: Job) -> bool:
        """It loads a vision model only with its processor's files."""
        return not job.tower

    def load(self, job: Job) -> None:
        os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
        os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", os.path.join(tempfile.gettempdir(), "unsloth"))
        importlib.import_module("unsloth")

    def settings(self, job: Job) -> dict[str, Any]:
        counting = {"include_num_input_tokens_seen": "non_padding"} if job.trainer == "SFT" else {}
        return super().settings(job) | counting

    def adapters(self, job: Job) -> dict[str, Any]:
        """Its base has them."""
        return {}

    def base(
        self, job: Job, tokenizer: "PreTrainedTokenizerFast", device: str, folder: str
    ) -> "PreTrainedModel":
        """It loads only from files, and chooses its own attention. Its adapters have no dropout."""
        loader = importlib.import_module("unsloth").FastLanguageModel

        checkpointing = {"use_gradient_checkpointing": False if self.by_hand else "unsloth"}
        model, _ = loader.from_pretrained(
            model_name=_save(job, tokenizer, device, folder),
            max_seq_length=job.packed_row or max(job.prompt + job.answer, 2 * job.longest + 1),
            dtype=job.dtype,
            load_in_4bit=job.in_nf4,
            full_finetuning=job.lora is None,
            fix_tokenizer=False,
            **checkpointing,
        )
        return loader.get_peft_model(model, **job.lora.options, **checkpointing) if job.lora else model


def _save(job: Job, tokenizer: "PreTrainedTokenizerFast", device: str, folder: str) -> str:
    """The path of the job's base model."""
    path = os.path.join(folder, "base")
    build(job.sizes, job.dtype, device).save_pretrained(path)
    tokenizer.save_pretrained(path)
    gc.collect()  # The model must not count towards the peak.
    torch.cuda.empty_cache()
    return path


def _load_in_nf4(job: Job, path: str, device: str, attention: str | None) -> "PreTrainedModel":
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return AutoModelForCausalLM.from_pretrained(
        path,
        dtype=job.dtype,
        device_map={"": device},
        attn_implementation=attention,
        quantization_config=config,
    )


def _flash_attention() -> str:
    return "flash_attention_4" if installed_version("flash-attn-4") else "flash_attention_2"


CONTENDERS = (
    {OURS: _Ours(), f"{OURS}-stock": _Ours(memory="stock"), LEAST: _Ours(memory="least")}
    | {f"{OURS}-fp8": _Ours(precision="fp8"), STOCK: Contender()}
    | {
        f"{name}{suffix}": kind(by_hand=bool(suffix))
        for name, kind in (("liger", _Liger), ("torch.compile", _Compiled), ("unsloth", _Unsloth))
        for suffix in ("", BY_HAND)
    }
    | {f"liger-fla{BY_HAND}": _LigerWithFla(by_hand=True)}
)
