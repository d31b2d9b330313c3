"""A PyTorch dataset over a store, and a batch sampler for it.

Samplers hand the dataset positions, never keys, so a worker's memory does not grow with the corpus.
"""

from ..errors import require

require("torch", "torch")

from .collating import Batch, collate  # noqa: E402
from .dataset import Dataset  # noqa: E402
from .sampler import BucketSampler  # noqa: E402

__all__ = ["Batch", "BucketSampler", "Dataset", "collate"]
