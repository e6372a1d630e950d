"""The calls that show what a job is doing besides training: saving, evaluating, generating."""

import functools
import io
import queue
from collections.abc import Callable
from typing import Any

import torch

from collector.frameworks.boot._collector_imports import when_imported
from collector.frameworks.pytorch.checkpoint_files import CheckpointFiles
from collector.frameworks.pytorch.hooks import Exits, safely
from collector.frameworks.pytorch.tracker import Tracker
from collector.vocabulary.names import CHECKPOINT, EVALUATION

Hook = Callable[..., None]  # `_hook` of patches.py

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")
# A module, a name in it, and the phase that each call of that is. An absent one is passed over.
_BLOCKS = (
    ("safetensors.torch", "save_file", CHECKPOINT),
    ("torch.distributed.checkpoint", "save", CHECKPOINT),
    ("torch.distributed.checkpoint", "async_save", CHECKPOINT),
    ("accelerate.accelerator", "Accelerator.save_state", CHECKPOINT),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint", CHECKPOINT),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.save_16bit_model", CHECKPOINT),
    ("megatron.core.dist_checkpointing.serialization", "save", CHECKPOINT),
    ("megatron.training.checkpointing", "save_checkpoint", CHECKPOINT),
    ("peft.peft_model", "PeftModel.save_pretrained", CHECKPOINT),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained", CHECKPOINT),
    ("transformers.trainer", "Trainer._save_checkpoint", CHECKPOINT),
    ("transformers.trainer", "Trainer.save_model", CHECKPOINT),
    ("transformers.trainer", "Trainer.evaluate", EVALUATION),
    *((f"{each}.trainer.trainer", "Trainer.save_checkpoint", CHECKPOINT) for each in _LIGHTNING),
    *((f"{each}.loops.evaluation_loop", "_EvaluationLoop.run", EVALUATION) for each in _LIGHTNING),
)
# The calls that write or read a checkpoint's file or folder, and how many of their first arguments
# may name it. The other libraries' saves and loads end in these, or in torch's own.
_FILES = (
    ("safetensors.torch", "save_file", CheckpointFiles.save, 2),
    ("safetensors.torch", "load_file", CheckpointFiles.load, 1),
    ("torch.distributed.checkpoint", "save", CheckpointFiles.save, 4),
    ("torch.distributed.checkpoint", "async_save", CheckpointFiles.save, 4),
    ("torch.distributed.checkpoint", "load", CheckpointFiles.load, 4),
    ("megatron.core.dist_checkpointing.serialization", "save", CheckpointFiles.save, 2),
    ("megatron.core.dist_checkpointing.serialization", "load", CheckpointFiles.load, 2),
    *(
        (f"{n}.trainer.trainer", "Trainer.save_checkpoint", CheckpointFiles.save, 2)
        for n in _LIGHTNING
    ),
)


def install(hook: Hook) -> None:
    def save(tracker: Tracker, exits: Exits, _: object = None, file: object = None) -> None:
        if not isinstance(file, io.BytesIO):  # which is how a tensor is pickled
            tracker.interludes.block(exits, CHECKPOINT)
            tracker.files.save(exits, file)

    def set_mode(tracker: Tracker, _: Exits, module: object, is_training: object = True) -> None:
        if is_training:
            tracker.interludes.before_training_mode()

    def watch_generate(module: Any) -> None:
        if hasattr(getattr(module, "GenerationMixin", None), "generate"):
            hook(module.GenerationMixin, "generate", Tracker.generate)

    hook(torch, "save", save, 2)
    _watch_file(hook, "load", CheckpointFiles.load, 1, torch)
    when_imported("transformers.generation.utils", functools.partial(safely, watch_generate))
    hook(torch.nn.Module, "train", set_mode, 2)
    for module, name, phase in _BLOCKS:
        when_imported(module, functools.partial(safely, _watch_block, hook, name, phase))
    for module, *call in _FILES:
        when_imported(module, functools.partial(safely, _watch_file, hook, *call))


def _watch_block(hook: Hook, name: str, phase: str, module: Any) -> None:
    _watch(hook, module, name, lambda tracker, exits: tracker.interludes.block(exits, phase), 0)


def _watch_file(hook: Hook, name: str, tell: Hook, arguments: int, module: Any) -> None:
    _watch(hook, module, name, lambda tracker, *rest: tell(tracker.files, *rest), arguments)


def _watch(hook: Hook, module: Any, name: str, before: Hook, arguments: int) -> None:
    *classes, function = name.split(".")
    owner = getattr(module, classes[0], None) if classes else module
    if hasattr(owner, function):
        hook(owner, function, before, arguments)


@functools.cache
def watch_queues(hook: Hook) -> None:
    """Only once a second thread takes batches, so that other jobs' queues stay as they are."""
    hook(queue.Queue, "put", lambda tracker, _, target: tracker.queues.notice_put(target), 1)
    hook(queue.Queue, "get", Tracker.take_from_queue, 1)
