"""All that knows a framework: Lightning, Accelerate and the Hugging Face Trainer."""

from .accelerate import upgrade
from .trainer import TrainerMixin

__all__ = ["TrainerMixin", "upgrade"]
