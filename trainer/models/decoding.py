"""Greedy decoding that gives `generate`'s tokens with less work. It is `generate`'s `custom_generate`.

A prefix that all prompts have is computed once, and keys and values are written in place. A row that has ended gives
its slot to one that waits, or else leaves the batch. transformers still prepares the inputs, the logits processors and
the stopping criteria.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache

from samestep.compat import of_transformers
from samestep.data.packing import common_length
from samestep.data.sources.examples import Ints
from samestep.trainer.models.families import steady_positions
from samestep.trainer.step.devices import sent
from samestep.trainer.step.passes import running

ROOM = 32  # tokens by which a layer's keys and values grow at a time, and by which they shrink
BEGINNING = 4  # at most one in so many slots is refilled at a time, since the new rows begin in a cache of their own
_LEAVING = 8  # rows leave once one in so many has ended, since that takes a pass for the new ones, or copies the cache
_BY_COLUMN = "attention_mask", "position_ids"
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
            self._held = tuple(each.new_empty(*each.shape[:2], end + ROOM, each.shape[3]) for each in new)
            for held, old in zip(self._held, (self.keys, self.values), strict=True):
                held[:, :, :start] = old if start else 0
        for held, each in zip(self._held, new, strict=True):
            held[:, :, start:end] = each
        self.keys, self.values = (held[:, :, :end] for held in self._held)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self._held = ()


class _Batch:
    """Rows that go through the model together. They are padded on the left, so that all end in the same column.

    So a row that comes later is, to the model, one with more padding, which the check before the run has tried.
    """

    def __init__(self, model: Any, rows: Ints, ids: Tensor, given: dict[str, Any], known: int = 0) -> None:
        """`given` are the model's further inputs, whose cache has the first `known` columns."""
        self.model, self.rows, self.ids, self.given, self._known = model, rows, ids, given, known
        self.is_going = ids.new_ones(len(rows), dtype=torch.bool)
        self._starts, self._is_first = np.zeros(len(rows), dtype=np.int64), True  # the columns before each prompt

    def add_token(self, process: Callable[..., Tensor], has_ended: Callable[..., Tensor], padding: int) -> None:
        new = None if self._is_first and not self._known else self.ids.shape[1] - self._known
        inputs = self.model.prepare_inputs_for_generation(
            self.ids, next_sequence_length=new, is_first_iteration=self._is_first, **self.given
        )
        outputs, self._known, self._is_first = self.model(**inputs, return_dict=True), self.ids.shape[1], False
        self.given = of_transformers.after_a_token(self.model, outputs, self.given)
        self.ids, starts = F.pad(self.ids, (0, 1)), np.unique(self._starts).tolist()
        for start in starts:  # processors and criteria count a row's tokens by its width
            own = sent(np.flatnonzero(self._starts == start), self.ids.device) if starts[1:] else slice(None)
            scores = process(self.ids[own, start:-1], outputs.logits[own, -1].to(torch.float32, copy=True))
            self.ids[own, -1] = scores.argmax(dim=-1).where(self.is_going[own], padding)
            self.is_going[own] &= ~has_ended(self.ids[own, start:], None)

    def take_ended(self, ended: dict[int, Tensor]) -> int:
        """Add the tokens of the rows that have just ended, and return how many go on."""
        is_going = self.is_going.cpu().numpy()
        for slot, row in zip(np.flatnonzero(~is_going), self.rows[~is_going], strict=True):
            if row not in ended:
                ended[row] = self.ids[slot, self._starts[slot] :].clone()
        self._starts[~is_going] = self._starts.max()  # so that they keep no columns
        return int(is_going.sum())

    def drop_ended(self) -> None:
        kept = self.is_going.nonzero()[:, 0]
        self.ids, self.is_going, self.given = self.ids[kept], self.is_going[kept], _of_rows(self.given, kept)
        self.rows, self._starts = (each[kept.cpu().numpy()] for each in (self.rows, self._starts))
        self._cache.reorder_cache(kept)

    def refill(self, new: "_Batch") -> None:
        """Put rows that have their first token into the slots of some that have ended."""
        slots, start = (~self.is_going).nonzero()[: len(new.rows), 0], self.ids.shape[1] - new.ids.shape[1]
        on_host = slots.cpu().numpy()
        self.rows[on_host], self._starts[on_host], self.is_going[slots] = new.rows, start, new.is_going
        for own, theirs in zip(self._by_column(), new._by_column(), strict=True):
            own[slots] = F.pad(theirs, (start, 0))
        for own, theirs in zip(self._cache.layers, new._cache.layers, strict=True):
            own.keys[slots, :, start:], own.values[slots, :, start:] = theirs.keys, theirs.values

    def trim(self) -> None:
        """Drop the columns before the oldest row."""
        if (unused := int(self._starts.min())) >= ROOM:
            self.ids, *others = (each[:, unused:] for each in self._by_column())
            self.given |= dict(zip(_BY_COLUMN, others, strict=True))
            self._starts, self._known = self._starts - unused, self._known - unused
            for layer in self._cache.layers:
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]

    def _by_column(self) -> list[Tensor]:
        return [self.ids, *(self.given[name] for name in _BY_COLUMN)]

    @property
    def _cache(self) -> Any:
        return self.given[of_transformers.cache_argument(self.model)]


def greedy(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **given: Any
) -> Tensor:
    """The prompts with their answers, padded. A model with other state than keys and values keeps all rows."""
    cache, padding = given.get(name := of_transformers.cache_argument(model)), generation_config.pad_token_id
    is_plain = _is_plain(cache) and all(key in {*_BY_ROW, name} or _is_constant(given[key]) for key in given)
    if is_decoder := is_plain and not model.config.is_encoder_decoder:
        given["attention_mask"] = _or_ones(given.get("attention_mask"), input_ids)
    # A row that has ended may wait for as many tokens again, and what some models do goes by the number of columns.
    room = steady_positions(model.config) - generation_config.max_length
    prefix = _shared_prefix(model, input_ids, given, name) if is_decoder and room >= 0 else DynamicCache()
    refills = is_decoder and not any(given[name].is_sliding) and room >= generation_config.max_length + ROOM
    refills &= getattr(given.get("position_ids"), "ndim", 0) == 2
    waiting, ended = np.arange(len(input_ids)), dict[int, Tensor]()

    def begun(count: int) -> _Batch:
        nonlocal waiting
        (rows, waiting), own = np.split(waiting, [count]), given
        if len(rows) < len(input_ids):
            own = _of_rows(given, sent(rows, input_ids.device)) | {name: copy.deepcopy(cache)}
        if is_plain:
            _write_in_place(own[name], prefix, own.get("attention_mask"))
        batch = _Batch(model, rows, input_ids[rows[0] : rows[-1] + 1], own, prefix.get_seq_length())
        batch.add_token(logits_processor, stopping_criteria, padding)
        batch.take_ended(ended)
        return batch

    def finish(batch: _Batch) -> None:
        while going := batch.take_ended(ended):
            if is_plain and _LEAVING * (free := len(batch.rows) - going) >= len(batch.rows):
                if refills and len(waiting):
                    batch.refill(begun(min(free, -(-len(batch.rows) // BEGINNING))))
                else:
                    batch.drop_ended()
            batch.trim()
            batch.add_token(logits_processor, stopping_criteria, padding)

    while len(waiting):
        finish(begun(running().micro.slots or len(waiting)))
    return torch.nn.utils.rnn.pad_sequence([ended[row] for row in sorted(ended)], True, padding)


def _is_plain(cache: Any) -> bool:
    if type(cache) is EncoderDecoderCache:
        return _is_plain(cache.self_attention_cache) and _is_plain(cache.cross_attention_cache)
    return type(cache) is DynamicCache and {*map(type, cache.layers)} <= {DynamicLayer, DynamicSlidingWindowLayer}


def _is_constant(value: Any) -> bool:
    return isinstance(value, int | None)


def _or_ones(mask: Tensor | None, ids: Tensor) -> Tensor:
    return torch.ones_like(ids) if mask is None else mask


def _of_rows(given: dict[str, Any], kept: Tensor) -> dict[str, Any]:
    def taken(value: Any) -> Any:
        if isinstance(value, dict):  # the encoder's outputs
            return type(value)(**{key: taken(each) for key, each in value.items()})
        if isinstance(value, tuple):
            return tuple(map(taken, value))
        return value[..., kept, :] if torch.is_tensor(value) and not value.is_floating_point() else value[kept]

    return given | {key: taken(given[key]) for key in _BY_ROW if given.get(key) is not None}


def _shared_prefix(model: Any, ids: Tensor, given: dict[str, Any], name: str) -> Any:
    """The cache of the tokens that all rows begin with, after their padding."""
    pads, prefix = (given["attention_mask"] == 0).sum(dim=1).tolist(), DynamicCache()
    rows = [row[pad:] for row, pad in zip(ids.cpu().numpy(), pads, strict=True)]
    if len(rows) > 1 and (count := min(common_length(rows[0], row[:-1]) for row in rows)):
        inputs = {"input_ids": ids, "position_ids": given.get("position_ids")}
        first = {key: each[..., :1, pads[0] : pads[0] + count] for key, each in inputs.items() if each is not None}
        model.base_model(**first, use_cache=True, **{name: prefix})
    return prefix


def _write_in_place(cache: Any, prefix: Any, mask: Any) -> None:
    """Make an empty cache one that grows in place, and give it as many columns as the prefix has.

    A row with padding has less of the prefix in those columns. It computes the rest where the others have their own.
    """
    own = getattr(cache, "self_attention_cache", cache)
    own.layers = [_InPlace() if type(layer) is DynamicLayer else layer for layer in own.layers]
    if count := prefix.get_seq_length():
        at = (torch.arange(count, device=mask.device) - (mask == 0).sum(dim=1, keepdim=True)).clamp(min=0)
        for number, layer in enumerate(prefix.layers):
            cache.update(*(states[0][:, at].transpose(0, 1) for states in (layer.keys, layer.values)), number)
