"""All that knows a framework: Lightning, Accelerate and the Hugging Face Trainer."""

from .accelerate import prepare, skip_first_batches, upgrade
from .trainer import TrainerMixin

__all__ = ["TrainerMixin", "prepare", "skip_first_batches", "upgrade"]
