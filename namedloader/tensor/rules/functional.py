"""Layers and losses. A dimension whose meaning changes, such as a layer's features, is unnamed."""

from __future__ import annotations

from typing import Any

from ..base import operand_names
from ..names import (
    Names,
    agreed,
    blank,
    removed,
    replaced,
    require_contracted,
    require_placed,
    shown,
    sole,
    wrapped,
)
from .pointwise import broadcast
from .reductions import reduced
from .table import rule, same

rule("""
    F.celu F.elu F.gelu F.hardshrink F.hardsigmoid F.hardswish F.hardtanh F.leaky_relu F.logsigmoid
    F.mish F.prelu F.relu F.relu6 F.rrelu F.selu F.sigmoid F.silu F.softplus F.softshrink
    F.softsign F.tanh F.tanhshrink F.threshold celu prelu rrelu selu threshold
    F.dropout F.dropout1d F.dropout2d F.dropout3d F.alpha_dropout F.feature_alpha_dropout dropout
    F.batch_norm F.group_norm F.instance_norm F.layer_norm F.local_response_norm F.rms_norm
    batch_norm group_norm instance_norm layer_norm rms_norm
    F.avg_pool1d F.avg_pool2d F.avg_pool3d F.lp_pool1d F.lp_pool2d F.lp_pool3d
    F.max_pool1d F.max_pool2d F.max_pool3d max_pool1d max_pool2d max_pool3d
    F.max_pool1d_with_indices F.max_pool2d_with_indices F.max_pool3d_with_indices
    F.max_unpool1d F.max_unpool2d F.max_unpool3d
    F.adaptive_avg_pool1d F.adaptive_avg_pool2d F.adaptive_avg_pool3d
    F.adaptive_max_pool1d F.adaptive_max_pool2d F.adaptive_max_pool3d
    F.adaptive_max_pool1d_with_indices F.adaptive_max_pool2d_with_indices
    F.adaptive_max_pool3d_with_indices F.fractional_max_pool2d F.fractional_max_pool3d
    F.fractional_max_pool2d_with_indices F.fractional_max_pool3d_with_indices
    F.pad constant_pad_nd F.interpolate F.channel_shuffle
""")(same)


@rule("F.gumbel_softmax")
def gumbel_softmax(
    logits: Any, tau: Any = 1, hard: bool = False, eps: Any = 0, dim: Any = -1
) -> Names:
    return operand_names(logits)


@rule("F.glu")
def glu(input: Any, dim: Any = -1) -> Names:
    names = operand_names(input)
    return replaced(names, wrapped(dim, len(names)), None)


@rule("F.linear")
def linear(input: Any, weight: Any, *_: Any, **__: Any) -> Names:
    names, weights = operand_names(input), operand_names(weight)
    require_contracted(names[-1], weights[-1])
    return names[:-1] + weights[:-1]


@rule("F.bilinear")
def bilinear(input1: Any, input2: Any, *_: Any, **__: Any) -> Names:
    return agreed(operand_names(input1)[:-1], operand_names(input2)[:-1]) + (None,)


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def convolution(input: Any, weight: Any, *_: Any, **__: Any) -> Names:
    names = operand_names(input)
    return replaced(names, len(names) - weight.ndim + 1, None)


@rule("F.pixel_shuffle F.pixel_unshuffle")
def pixel_shuffle(input: Any, *_: Any, **__: Any) -> Names:
    names = operand_names(input)
    return replaced(names, len(names) - 3, None)


@rule("F.unfold")
def patches(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:-3] + blank(2)


@rule("F.fold")
def fold(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:-2] + blank(3)


@rule("F.grid_sample grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(input: Any, grid: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:2] + operand_names(grid)[1:-1]


@rule("F.embedding")
def embedding(input: Any, weight: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input) + operand_names(weight)[1:]


@rule("F.embedding_bag")
def embedding_bag(input: Any, weight: Any, *_: Any, **__: Any) -> Names:
    return (operand_names(input)[:-1] or blank(1)) + operand_names(weight)[1:]


@rule("F.one_hot")
def one_hot(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input) + (None,)


def _require_mask(what: str, mask: Any, scores: Names) -> None:
    """`scores` ends with the names of the query's steps and of the key's."""
    given = operand_names(mask)
    if given:
        # In self-attention, the steps that have lost their name are those that have kept it.
        steps = scores[-2:]
        is_shared = None in steps and shown(given[-1 if steps[1] is None else -2 :][0]) in steps
        require_placed(what, given, scores[:-2] + sole(steps) * 2 if is_shared else scores)


@rule("F.scaled_dot_product_attention")
def attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **__: Any) -> Names:
    queries, keys, values = operand_names(query), operand_names(key), operand_names(value)
    require_contracted(queries[-1], keys[-1])
    require_contracted(keys[-2], values[-2])
    outer = queries[:-2] if len(keys) != len(queries) else _first_of(queries[:-2], keys[:-2])
    _require_mask("the attention mask", attn_mask, outer + (queries[-2], keys[-2]))
    return queries[:-1] + values[-1:]


def _first_of(ours: Names, theirs: Names) -> Names:
    return tuple([a or b for a, b in zip(ours, theirs, strict=True)])


@rule("F.multi_head_attention_forward")
def multi_head_attention(
    query: Any,
    key: Any,
    *_: Any,
    key_padding_mask: Any = None,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    **__: Any,
) -> list[Names]:
    queries, keys = operand_names(query), operand_names(key)
    # Learned queries are plain, and then the key knows the batch.
    batch, steps = _first_of(queries[1:-1], keys[1:-1]), (queries[0], keys[0])
    require_placed("key_padding_mask", operand_names(key_padding_mask), batch + keys[:1])
    _require_mask("attn_mask", attn_mask, steps)
    heads = blank(0 if average_attn_weights else 1)
    return [queries[:1] + batch + (None,), batch + heads + steps]


@rule("torch.lstm torch.gru torch.rnn_tanh torch.rnn_relu")
def recurrent(input: Any, *rest: Any) -> list[Names] | None:
    names = operand_names(input)
    if len(names) != 3:  # a packed sequence
        return None
    batch_first = rest[-1]
    state = (None, names[0 if batch_first else 1], None)
    return [names[:2] + (None,), state, state]


@rule("torch.lstm_cell torch.gru_cell torch.rnn_tanh_cell torch.rnn_relu_cell")
def recurrent_cell(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:-1] + (None,)


@rule("F.cosine_similarity")
def cosine_similarity(input: Any, other: Any, dim: Any = 1, *_: Any, **__: Any) -> Names:
    return reduced(broadcast(input, other), dim, False)


@rule("F.pairwise_distance")
def pairwise_distance(
    input: Any, other: Any, p: Any = 2, eps: Any = 0, keepdim: bool = False
) -> Names:
    return reduced(broadcast(input, other), -1, keepdim)


# A loss's rule gives the names for reduction="none". A reduced loss has no dimension to name.


@rule("""
    F.binary_cross_entropy F.binary_cross_entropy_with_logits F.gaussian_nll_loss
    F.hinge_embedding_loss F.huber_loss F.kl_div F.l1_loss F.mse_loss F.poisson_nll_loss
    F.smooth_l1_loss F.soft_margin_loss F.margin_ranking_loss
""")
def elementwise_loss(input: Any, target: Any, *_: Any, **__: Any) -> Names:
    return broadcast(input, target)


@rule("F.cross_entropy F.nll_loss F.multi_margin_loss")
def class_loss(input: Any, target: Any, *_: Any, **__: Any) -> Names:
    names, target_names = operand_names(input), operand_names(target)
    classes = [min(1, len(names) - 1)]
    if len(target_names) == len(names):
        require_placed("the target", target_names, names)
        target_names = removed(target_names, classes)
    else:
        require_placed("the target", target_names, removed(names, classes), names[classes[0] :][:1])
    return agreed(removed(names, classes), target_names)


@rule("""
    F.cosine_embedding_loss F.multilabel_margin_loss F.multilabel_soft_margin_loss
    F.triplet_margin_loss F.triplet_margin_with_distance_loss
""")
def row_loss(input: Any, *_: Any, **__: Any) -> Names:
    return operand_names(input)[:-1]


@rule("F.ctc_loss")
def ctc_loss(log_probs: Any, *_: Any, **__: Any) -> Names:
    return operand_names(log_probs)[1:-1]
