"""A `gather_for_metrics` for batches that differ in size between the ranks, or are filler.

Accelerate's own assumes one size, and aborts the process otherwise.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..batching.budget_sampler import BudgetBatches
from ..foreign.inspection import length_of
from ..foreign.wrappers import layers_of


def gather_exactly(accelerator: Any, trainer: Any = None) -> None:
    """Give this accelerator our method. It leaves the batches of other loaders to Accelerate's."""
    vars(accelerator).setdefault("gather_for_metrics", functools.partial(_gathered, accelerator))
    if trainer is not None:  # It has kept the method that the accelerator had.
        trainer.gather_function = functools.partial(
            accelerator.gather_for_metrics, use_gather_object=trainer.args.eval_use_gather_object
        )


def holds_filler(prepared: Any) -> bool | None:
    """Whether the loop's present batch is filler. None if Accelerate's own rule is the one."""
    if "_holds_filler" in getattr(prepared, "__dict__", ()):
        return bool(prepared._holds_filler())
    layers: list[Any] = layers_of(getattr(prepared, "batch_sampler", None))
    shard = next((each for each in layers if hasattr(each, "process_index")), None)
    if shard is None or not any(isinstance(each, BudgetBatches) for each in layers):
        return None
    # Accelerate makes up the last step with the epoch's first batches.
    batches = length_of(shard.batch_sampler) if prepared.end_of_dataloader else None
    return bool(batches and 0 < batches % shard.num_processes <= shard.process_index)


def _gathered(accelerator: Any, input_data: object, use_gather_object: bool = False) -> object:
    from accelerate.utils import gather_object, recursively_apply

    is_filler = holds_filler(accelerator.gradient_state.active_dataloader)
    if is_filler is None:
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return gather_object([] if is_filler else input_data)
    return recursively_apply(functools.partial(_rows, accelerator, is_filler), input_data)


def _rows(accelerator: Any, is_filler: bool, tensor: torch.Tensor) -> torch.Tensor:
    """The rows of all ranks, in the ranks' order."""
    tensor = tensor if tensor.ndim else tensor[None]
    own = torch.tensor([[len(tensor), 0 if is_filler else len(tensor)]], device=tensor.device)
    lengths, counts = accelerator.gather(own).T.tolist()
    size = max(lengths)
    # Accelerate's pad_across_processes would change the dtype of a bool tensor, on some ranks only.
    filling = tensor.new_zeros((size - len(tensor), *tensor.shape[1:]))
    padded = accelerator.gather(torch.cat([tensor, filling]))
    return torch.cat([padded[rank * size :][:rows] for rank, rows in enumerate(counts)])
