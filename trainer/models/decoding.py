"""Greedy decoding that gives `generate`'s tokens with less work. It is `generate`'s `custom_generate`.

A prefix that all prompts have is computed once, rows leave the batch when they have ended, and keys and values are
written in place. transformers still prepares the inputs, the logits processors and the stopping criteria.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from samestep.compat import of_transformers
from samestep.data.packing import common_length

_ROOM = 64  # tokens by which a layer's keys and values grow at a time
_LEAVING = 8  # rows leave once one in so many has ended, since that copies the cache
_BY_ROW = {"attention_mask", "position_ids", "decoder_attention_mask", "decoder_position_ids", "encoder_outputs"}


class _InPlace(DynamicLayer):  # type: ignore[misc]
    """transformers' own layer copies all of its keys and values for each new token."""

    keys: Tensor
    values: Tensor
    _held: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start, new = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.shape[2]
        if not self._held or end > self._held[0].shape[2] or self.keys.data_ptr() != self._held[0].data_ptr():
            self._held = tuple(each.new_empty(*each.shape[:2], end + _ROOM, each.shape[3]) for each in new)
            for held, old in zip(self._held, (self.keys, self.values), strict=True):
                held[:, :, :start] = old if start else 0
        for held, each in zip(self._held, new, strict=True):
            held[:, :, start:end] = each
        self.keys, self.values = (held[:, :, :end] for held in self._held)
        return self.keys, self.values


def greedy(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **given: Any
) -> Tensor:
    """The prompts with their answers, padded. A model with other state than keys and values keeps all rows."""
    cache, known = given.get(name := of_transformers.cache_argument(model)), 0
    if is_plain := _is_plain(cache) and all(key in {*_BY_ROW, name} or _is_constant(given[key]) for key in given):
        own: Any = getattr(cache, "self_attention_cache", cache)
        own.layers = [_InPlace() if type(layer) is DynamicLayer else layer for layer in own.layers]
        known = 0 if model.config.is_encoder_decoder else _fill_with_prefix(model, input_ids, given, name)
    padding, rows = generation_config.pad_token_id, torch.arange(len(input_ids), device=input_ids.device)
    ended, is_going, is_first = dict[int, Tensor](), torch.ones_like(rows, dtype=torch.bool), True
    while going := int(is_going.sum()):
        if is_plain and _LEAVING * (len(rows) - going) >= len(rows):
            ended |= dict(zip(rows[~is_going].tolist(), input_ids[~is_going], strict=True))
            kept = is_going.nonzero()[:, 0]
            rows, input_ids, is_going, given = rows[kept], input_ids[kept], is_going[kept], _of_rows(given, kept, name)
        new = None if is_first and not known else input_ids.shape[1] - known
        inputs = model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=new, is_first_iteration=is_first, **given
        )
        outputs, known, is_first = model(**inputs, return_dict=True), input_ids.shape[1], False
        given = of_transformers.after_a_token(model, outputs, given)
        scores = logits_processor(input_ids, outputs.logits[:, -1].to(torch.float32, copy=True))
        input_ids = torch.cat([input_ids, scores.argmax(dim=-1).where(is_going, padding)[:, None]], dim=1)
        is_going &= ~stopping_criteria(input_ids, None)
    ended |= dict(zip(rows.tolist(), input_ids, strict=True))
    return torch.nn.utils.rnn.pad_sequence([ended[row] for row in sorted(ended)], True, padding)


def _is_plain(cache: Any) -> bool:
    if type(cache) is EncoderDecoderCache:
        return _is_plain(cache.self_attention_cache) and _is_plain(cache.cross_attention_cache)
    return type(cache) is DynamicCache and {*map(type, cache.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | None)


def _of_rows(given: dict[str, Any], kept: Tensor, cache: str) -> dict[str, Any]:
    def taken(value: Any) -> Any:
        if isinstance(value, dict):  # the encoder's outputs
            return type(value)(**{key: taken(each) for key, each in value.items()})
        return value[..., kept, :] if torch.is_tensor(value) and not value.is_floating_point() else value[kept]

    given[cache].reorder_cache(kept)
    return given | {key: taken(given[key]) for key in _BY_ROW if given.get(key) is not None}


def _fill_with_prefix(model: Any, ids: Tensor, given: dict[str, Any], name: str) -> int:
    """Give the cache its first columns, and return how many. The rows are padded on the left.

    A row with padding has less of the prefix in those columns. It computes the rest where the others have their own.
    """
    mask = given["attention_mask"] if given.get("attention_mask") is not None else torch.ones_like(ids)
    pads = (mask == 0).sum(dim=1)
    rows = [row[pad:] for row, pad in zip(ids.cpu().numpy(), pads.tolist(), strict=True)]
    count = min(common_length(rows[0], row[:-1]) for row in rows)
    if len(rows) < 2 or not count:
        return 0
    prefix = ids[:1, int(pads[0]) :][:, :count]
    model.base_model(input_ids=prefix, use_cache=True, **{name: (alone := DynamicCache())})
    at = (torch.arange(count, device=ids.device) - pads[:, None]).clamp(min=0)
    for number, layer in enumerate(alone.layers):
        given[name].update(*(states[0][:, at].transpose(0, 1) for states in (layer.keys, layer.values)), number)
    return count
