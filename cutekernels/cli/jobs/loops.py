"""The two loops that train a job: the trainer's own, and one written by hand.

`log` gets the tokens so far, the loss and the gradient norm after each step. `at_edge` gets None before each
pass, and its batch after.
"""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from cutekernels._compat import tree_map_only

if TYPE_CHECKING:
    from transformers import Trainer

Log = Callable[[int, float, float], object]


def trainers_own(trainer: "Trainer", log: Log, at_edge: Callable[[Any], object]) -> None:
    """It cannot wrap `training_step`: `patch` takes that for the user's code, which may change weights."""
    from transformers import PrinterCallback, TrainerCallback, TrainerState

    def after_pass(batch: Any) -> int:
        at_edge(batch)
        if not trainer.accelerator.sync_gradients:
            at_edge(None)
        return count_operations(batch)

    class Clock(TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            at_edge(None)

        def on_log(self, args: object, state: TrainerState, control: object, logs: dict, **_: object) -> None:
            if "loss" in logs:
                tokens = state.num_input_tokens_seen or logs["num_tokens"]
                log(int(tokens), float(logs["loss"]), float(logs["grad_norm"]))

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(Clock())
    count_operations, trainer.floating_point_ops = trainer.floating_point_ops, after_pass
    trainer.train()


def handwritten(trainer: "Trainer", log: Log, at_edge: Callable[[Any], object]) -> None:
    """The trainer only holds the model, the samples and the settings."""
    from transformers.integrations.liger import apply_liger_kernel

    model, settings = trainer.model.train(), trainer.args
    if settings.use_liger_kernel:
        apply_liger_kernel(model, None)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.learning_rate, fused=True)
    loader = torch.utils.data.DataLoader(
        trainer.train_dataset, settings.train_batch_size, collate_fn=trainer.data_collator
    )
    batches, passes, tokens = iter(loader), settings.gradient_accumulation_steps, 0
    for _ in range(settings.max_steps):
        losses = []
        for batch in itertools.islice(batches, passes):
            mask = batch.get("attention_mask")
            tokens += batch["input_ids"].numel() if mask is None else int(mask.sum())
            batch = tree_map_only(torch.Tensor, lambda each: each.to(settings.device), dict(batch))
            at_edge(None)
            with torch.autocast(settings.device.type, torch.bfloat16):
                loss = model(**batch).loss / passes
            loss.backward()
            at_edge(batch)
            losses.append(loss.detach())
        norm = torch.nn.utils.clip_grad_norm_(trained, settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        log(tokens, float(sum(losses)), float(norm))
