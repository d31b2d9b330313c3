"""A PyTorch dataset over a store, and a batch sampler for it.

Samplers hand the dataset positions, never keys, so a worker's memory does not grow with the corpus.
"""

from ..errors import require

require("torch", "torch")

from .dataset import Batch, Dataset, collate  # noqa: E402
from .sampler import BucketSampler  # noqa: E402

__all__ = ["Batch", "BucketSampler", "Dataset", "collate"]
