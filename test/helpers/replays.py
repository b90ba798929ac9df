"""Makes `graphs` act whatever the timing, and on the CPU, where a replay runs the captured function again."""

import contextlib
from unittest import mock

import torch
from cards import PretendCard

from cutekernels.dispatch.tally import withheld
from cutekernels.integrations.decoder import capture, graphs
from cutekernels.integrations.decoder.buckets import FixedPacking
from cutekernels.integrations.memory import budget, card
from cutekernels.ops.attention import reference

EAGER_PASSES = 3  # Before the first capture.


class WaitingWatch:
    def __init__(self, device):
        pass

    def stop(self):
        pass

    def read(self):
        return 0.1, 0.01


class PretendPool:
    size = 2**30

    def __init__(self, device):
        pass

    def lend(self, tensor):
        return tensor

    def take_turn(self):
        pass

    def capture(self, function):
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")

        def replay():
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.inference_mode(modes[0]))
                stack.enter_context(torch.set_grad_enabled(modes[1]))
                stack.enter_context(torch.autocast("cpu", *autocast))
                stack.enter_context(withheld())
                function()

        # The boundaries are not there yet, since a real capture runs nothing.
        with torch.random.fork_rng([]), mock.patch.object(reference, "_spans", return_value=[]):
            function()
        return replay


class PretendDraws(capture.Draws):
    def __init__(self, device):
        self._generator, self._state = torch.default_generator, torch.get_rng_state()

    def count(self):
        return 0


def wait_for_the_host(monkeypatch, device):
    """Returns the pretend card, on the CPU."""
    monkeypatch.setattr(capture, "Stopwatch", WaitingWatch)
    if device == "cuda":
        monkeypatch.setattr(card, "_OWN_BYTES", 2**50)  # The other workers are no neighbours.
        monkeypatch.setattr(budget, "budgets", {})
        torch.cuda.reset_peak_memory_stats()
        return None
    monkeypatch.setattr(graphs, "FixedPacking", lambda bucket, table: FixedPacking(bucket, table.zero_()))
    monkeypatch.setattr(capture, "Draws", PretendDraws)
    monkeypatch.setattr(capture, "Pool", PretendPool)
    monkeypatch.setattr(capture, "can_capture", lambda device: True)
    return PretendCard(monkeypatch)
