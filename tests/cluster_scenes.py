"""What the tests of gradient sums and shards make other processes do."""

import errno
import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import scenes
import tiny
import torch
from torch.distributed.checkpoint import HuggingFaceStorageWriter
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

from upweight.engine.hardware import Hardware
from upweight.engine.sampler import SamplingParams
from upweight.errors import UserError
from upweight.models import build
from upweight.runtime import processes
from upweight.training.learner import PolicyLearner


def faults_while_summing(out, settings):
    """Each fault strikes the second process after its backward pass has sent a bucket.

    Returns how the run ended, and the faults that never struck.
    """
    faults = [UserError("A bad row."), None, None, torch.OutOfMemoryError()]
    faults *= int(os.environ["RANK"])
    sent, send, loss = [], torch.distributed.all_reduce, PolicyLearner.loss

    def sending(*arguments, **keywords):
        sent.append(arguments)
        return send(*arguments, **keywords)

    def strike(_):
        if sent and faults and (fault := faults.pop()):
            raise fault

    def hooked(learner, *arguments):
        sent.clear()
        with learner.model.get_input_embeddings().register_forward_hook(
            lambda _, __, embedded: embedded.register_hook(strike) and None
        ):
            return loss(learner, *arguments)

    with (
        patch.object(torch.distributed, "all_reduce", sending),
        patch.object(PolicyLearner, "loss", hooked),
    ):
        try:
            return scenes.train(out, settings), faults
        except UserError as error:
            return str(error), faults


def sharded_policy(folder):
    """When it was loading; and for much and for no memory, what decoding gathered and drew."""
    gathers, gather = [], _fsdp_collectives.DefaultAllGather.__call__
    moments, load = [], build._load

    def gathering(self, output_tensor, *arguments, **keywords):
        gathers.append(output_tensor.dtype)
        return gather(self, output_tensor, *arguments, **keywords)

    def loading(*arguments):
        moments.append(time.monotonic())
        policy = load(*arguments)
        moments.append(time.monotonic())
        return policy

    _fsdp_collectives.DefaultAllGather.__call__, build._load = gathering, loading
    with processes.together("cpu"):
        policy, found = trained_in_bfloat16(folder, parallel="fsdp"), []
        for free in (2**40, 0 if processes.rank() else 2**40):
            gathers.clear()
            with patch.object(Hardware, "free_memory", free):
                found.append((drawn(policy), list(gathers)))
        return moments, found, scored(policy)


def trained_in_bfloat16(folder, **settings):
    return tiny.policy(folder, {"lora_rank": 0}, dtype="bfloat16", **settings)


def drawn(policy):
    rollouts = policy.sample(
        [[3, 4, 5], [6], [7, 8]], [[0], [1], [2]], SamplingParams(max_tokens=6)
    )
    return [list(one.ids) for (one,) in rollouts]


def scored(policy):
    policy.hardware.micro_batch_tokens = 1  # so that rows round alike, however they are shared out
    with torch.no_grad():
        return [row.tolist() for row in policy.logprobs([([3, 4], [[5, 6]]), ([7], [[8, 9, 3]])])]


def failing_to_write(name, how, out, settings):
    """The last process tears its shards of the checkpoint file `name`, and dies or fails."""
    write = HuggingFaceStorageWriter.write_data

    def writing(writer, *arguments):
        written = write(writer, *arguments)
        if name in str(writer.path) and processes.rank() == processes.count() - 1:
            os.truncate(max(Path(writer.path).iterdir()), 100)
            if how == "killed":
                signal.raise_signal(signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return written

    HuggingFaceStorageWriter.write_data = writing
    return scenes.train(out, settings)
