"""What trainers do to a batch sampler without telling it. Only the call stack shows these things."""

from __future__ import annotations

import itertools
import sys
import traceback
from types import FrameType

_ACCELERATES_PASSES = ("DataLoaderShard.__iter__", "DataLoaderDispatcher.__iter__")


def is_loader(caller: FrameType) -> bool:
    return bool(caller.f_globals.get("__name__", "").startswith(("torch.", "accelerate.")))


def is_trainer(caller: FrameType) -> bool:
    return bool(
        caller.f_globals.get("__name__", "").startswith(("accelerate.", "lightning.", "pytorch_lightning."))
    )


def counts_passes(caller: FrameType) -> bool:
    """Whether Accelerate is stating the epoch unasked. It counts only the passes that ran to their end."""
    frames = itertools.takewhile(is_trainer, (frame for frame, _ in traceback.walk_stack(caller)))
    return any(frame.f_code.co_qualname in _ACCELERATES_PASSES for frame in frames)


def is_in_accelerates_pass() -> bool:
    """Whether Accelerate's loader is fetching or starting its workers. A forked one inherits that stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_qualname not in _ACCELERATES_PASSES:
        frame = frame.f_back
    return frame is not None


def with_repeats(epoch: int, repeats: int) -> int:
    """A number for a further pass or draw within an epoch, which no later epoch will have."""
    return epoch + (repeats << 32)


def shares_out_batches(caller: FrameType) -> bool:
    """Whether the caller is Accelerate's wrapper, which itself gives each rank every nth batch.

    Sharing the batches out twice would drop most of each epoch.
    """
    return caller.f_code.co_qualname.startswith("BatchSamplerShard.")


def lightnings_epoch(caller: FrameType) -> int | None:
    """The trainer's epoch, if Lightning is setting up its loader.

    It starts the workers before it calls `set_epoch`, so every resumed run would begin by repeating epoch 0.
    """
    for frame, _ in traceback.walk_stack(caller):
        if frame.f_code.co_qualname == "_FitLoop.setup_data":
            return int(frame.f_locals["self"].trainer.current_epoch)
    return None
