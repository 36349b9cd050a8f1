"""All that knows a framework: Lightning, Accelerate and the Hugging Face Trainer."""

from .. import hooks
from . import callers
from .accelerate import prepare, skip_first_batches, upgrade
from .trainer import TrainerMixin

__all__ = ["TrainerMixin", "prepare", "skip_first_batches", "upgrade"]

hooks.installed = hooks.Hooks(
    callers.original_of, callers.before_rebuild, callers.before_iter, callers.state_for_caller
)
