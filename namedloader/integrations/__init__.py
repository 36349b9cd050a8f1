"""All that knows a framework: Lightning, Accelerate and the Hugging Face Trainer."""

from .accelerate import TrainerMixin, upgrade

__all__ = ["TrainerMixin", "upgrade"]
