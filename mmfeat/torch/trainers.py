"""What trainers do to a batch sampler without telling it. Only the call stack shows these things."""

from __future__ import annotations

import traceback
from types import FrameType


def is_loader(caller: FrameType) -> bool:
    return bool(caller.f_globals.get("__name__", "").startswith(("torch.", "accelerate.")))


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
