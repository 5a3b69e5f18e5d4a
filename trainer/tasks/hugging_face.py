"""Tasks whose model and tokenizer come from transformers."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import nn

from samestep.compat import of_transformers
from samestep.configs import Refusal, Split
from samestep.data import cache
from samestep.data.sources.encoded import TokenCounts
from samestep.data.sources.prepared import Prepared
from samestep.data.sources.stream import StreamedTable
from samestep.trainer.models import balancing, families, packed, tokenizing
from samestep.trainer.models.files import Pretrained, Provenance
from samestep.trainer.models.pretrained import PretrainedModel
from samestep.trainer.tasks.capabilities import Capabilities
from samestep.trainer.tasks.model import has_4_bits
from samestep.trainer.tasks.table import TableTask

_ADDED = "rows have tokens that the checkpoint has no embeddings for"


class HuggingFaceTask(TableTask):
    """It loads `model.name` with its tokenizer, applies `model.lora`, and exports as transformers or peft would."""

    auto_class: Any  # such as transformers.AutoModelForCausalLM
    peft_task: str | None = None  # peft's name for that, such as "CAUSAL_LM", if it has one
    config_keys: tuple[str, ...] = ()  # that `model.config` may hold although the model's config lacks them
    #: A method (model, batch) that gives a value for each row from the untrained model, for `example["precomputed"]`.
    precompute: Callable[[Any, Any], Any] | None = None
    #: A method (examples, share) that gives what `collate` does, but with the model's inputs `packed`.
    pack: Callable[[list[Any], float], Any] | None = None
    _has_task_head = True
    _longest_row = 0  # of the splits that have been opened, with what is generated for it

    @property
    def narrows_frozen(self) -> bool:  # type: ignore[override]
        return not self.capabilities.has_after_step

    @cached_property
    def overflows_fp16(self) -> bool:  # type: ignore[override]
        return families.overflows_fp16(self.pretrained_config)

    @property
    def one_at_a_time(self) -> bool:  # type: ignore[override]
        """LongRoPE changes its frequencies for a whole pass when one row of it is long."""
        longest = min(self._longest_row or self.max_length, self.max_length)
        return longest > families.rope_switch(self.pretrained_config)

    def configure(self, config: Any) -> None:
        """Fit the model's config to the data. Not called for a config that a run has saved."""

    @cached_property
    def _pretrained(self) -> PretrainedModel:
        source = Provenance(self.config.model, lambda: self.restored_from)
        return PretrainedModel(source, self, has_task_head=self._has_task_head)

    def _find_capabilities(self) -> Capabilities:
        found = replace(super()._find_capabilities(), pretrained=self._pretrained, precompute=self.precompute)
        return replace(found, balances_experts=lambda: self.balances_experts)

    @property
    def files(self) -> Pretrained:
        """Where the config and the tokenizer come from."""
        return self._pretrained.source.files

    def fetch_files(self, splits: Sequence[Split]) -> None:
        super().fetch_files(splits)
        self._pretrained.download(self.config.run.accept_changes)

    def load_tokenizer(self) -> Any:
        return self.files.holding("tokenizer_config.json").load(transformers.AutoTokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        """A task for a model that has none sets `tokenizer = None`."""
        tokenizer = self.load_tokenizer()
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Refusal(f"{self.files.name} has no tokenizer. Save the model's tokenizer into that folder.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @cached_property
    def pretrained_config(self) -> Any:
        """The config as its source has it, with the user's overrides."""
        return self._pretrained.read_config(self.config_keys)

    @cached_property
    def model_config(self) -> Any:
        if of_transformers.models_of(getattr(self, "auto_class", None)) is None:
            raise Refusal(f"{type(self).__name__} needs an Auto class of transformers, as in `auto_class = AutoModel`.")
        self._pretrained.check_family(config := copy.deepcopy(self.pretrained_config), self.config.task)
        if self.restored_from is None:
            self.configure(config)
        return config

    @cached_property
    def balances_experts(self) -> bool:
        """Whether the step adds the load-balancing loss of a mixture of experts, as the model's own loss would."""
        return not self.capabilities.has_step_loss and balancing.is_added(self.model_config, self.auto_class)

    def _check_split(self, split: Split) -> None:
        if split == "train":
            families.check_expert_capacity(self.pretrained_config, self.config.batch.together)
            self._pretrained.check_balancing(self.balances_experts)

    def _note_rows(self, split: Split, dataset: Prepared | StreamedTable) -> None:
        if isinstance(dataset, Prepared):
            longest, has_added = int(dataset.index[:, [0, 2]].sum(axis=1).max()), dataset.facts["counts"].get(_ADDED)
        else:  # a stream may yet bring any token, if the task counts tokens at all
            longest, has_added = self.max_length, any(_ADDED in each.counts for each in dataset.some_examples(8))
        self._longest_row = max(self._longest_row, longest)
        if has_added:
            self._pretrained.grow_vocabulary(self.tokenizer, split)

    @cached_property
    def max_positions(self) -> int:
        """The longest sequence that the model takes."""
        return families.max_positions(self.pretrained_config, "encoder")

    @cached_property
    def max_length(self) -> int:
        asked = self.config.data.max_length
        return self.max_positions if asked == "auto" else min(asked, self.max_positions)

    def cache_key(self) -> Any:
        if self.tokenizer is None:
            return None
        return [self._tokenizer_key, self.max_positions, min(self.known_tokens, len(self.tokenizer))]

    @cached_property
    def _tokenizer_key(self) -> str | None:
        if self.tokenizer is None:
            return None
        return tokenizing.settings_key(self.tokenizer, self.files.holding("tokenizer_config.json").folder())

    def tokenize(self, most: int, **texts: list[str]) -> list[tuple[dict[str, Any], bool]]:
        """Each text, or pair, in at most `most` tokens, and whether it was truncated. See `bare` too."""
        bare = {name: list(map(self.bare, column)) for name, column in texts.items()}
        return tokenizing.truncated(self.tokenizer, most, bare)

    @cached_property
    def bare(self) -> Callable[[str], str]:
        """A function that takes off a text's ends the tokens that the tokenizer is going to put there."""
        added = self.tokenizer.convert_ids_to_tokens([*self.around[0], *self.around[1]])
        return tokenizing.without_tokens([*added, self.tokenizer.pad_token])

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a text, and after it."""
        return tokenizing.around_a_text(self.tokenizer)

    def prefixed(self, prefix: str, text: str) -> str:
        """A prefix such as "query: " is not put before a text that starts with it."""
        if not prefix:
            return text
        text = self.bare(text)
        is_there = prefix.rstrip().endswith(":") and text.lstrip()[: len(prefix)].lower() == prefix.lower()
        return text if is_there else prefix + text

    def without_middle(self, text: str, most: int) -> str:
        """A text that is quick to tokenize, and has the same first and last `most` tokens."""
        return tokenizing.both_ends(self.tokenizer, text, most)

    def ends_of(self, ids: Any, most: int) -> Any:
        """The first and the last of these tokens, for `shortened`."""
        return np.asarray(ids)[self.kept_of(ids, most)]

    def kept_of(self, ids: Any, most: int) -> Any:
        """The mask for `ends_of`. Separators stay too, since some models count them."""
        at, separators = np.arange(len(ids)), [self.tokenizer.eos_token_id, self.tokenizer.sep_token_id]
        return (at < most // 2) | (at >= len(ids) - (most + 1) // 2) | np.isin(ids, list(filter(None, separators)))

    def token_counts(
        self, ids: list[int], truncated: bool, answer: Sequence[int] = (), prefix: int = 0
    ) -> dict[str, int]:
        """What these tokens add to `Encoded.counts`. The first `prefix` of them say nothing of the row's language."""
        (unknown, padding), every = self._special_ids, [*ids, *answer]
        own = len(every) - max(min(prefix, len(ids) - 1), 0)
        counts = TokenCounts(truncated, own, every.count(unknown), len(answer), answer.count(unknown))
        return counts.as_counts() | {_ADDED: max(padding, max(every, default=0)) >= self.known_tokens}

    @cached_property
    def _special_ids(self) -> tuple[int, int]:
        """The unknown token and the padding. GPT-2 never needs the first, and gives its name to the end token."""
        unknown = self.tokenizer.unk_token_id
        return -1 if unknown in (None, self.tokenizer.eos_token_id) else unknown, self.tokenizer.pad_token_id

    @cached_property
    def known_tokens(self) -> int:
        """Tokens from this id on make the embeddings grow."""
        return int(getattr(self.pretrained_config.get_text_config(), "vocab_size", None) or len(self.tokenizer))

    def model(self) -> nn.Module:
        return self._pretrained.build()

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The model's output, with no cache of keys and values."""
        with packed.packed_backbone(model, inputs["packing"]) if "packing" in inputs else contextlib.nullcontext():
            return model(**inputs, **({"use_cache": False} if getattr(model.config, "use_cache", False) else {}))

    def packed(self, inputs: dict[str, Any], share: float) -> dict[str, Any]:
        """For `pack`: inputs that are padded on the right, marked so that `forward` and `token_loss` pack them."""
        return packed.with_packing(inputs, share, families.unnumbered(self.pretrained_config))

    def without_weights(self) -> nn.Module:
        return self._pretrained.skeleton()

    def load_pretrained(self, files: Pretrained, config: Any) -> nn.Module:
        return self._pretrained.load(files, config)

    def trained_in_full(self, model: Any) -> list[str]:
        """What trains in full beside LoRA adapters."""
        return self._pretrained.head(model) + self._pretrained.grown_embeddings(model)

    def load(self, folder: Path) -> nn.Module:
        return self._pretrained.load_export(self.config.run.accept_changes)

    def export(self, model: Any, folder: Path) -> None:
        self.save_preprocessing(folder)
        self._pretrained.export(model, folder, self.peft_task)

    def has_same_weights(self) -> bool:
        return self._pretrained.source.has_same_weights()

    def save_preprocessing(self, folder: Path) -> None:
        """All but the weights. It goes into the export, and into the run's own files."""
        self.model_config.save_pretrained(folder)
        if self.tokenizer is not None:
            tokenizing.save(self.tokenizer, folder)

    def save_assets(self, folder: Path) -> None:
        self.save_preprocessing(folder)
        self._pretrained.source.save_origin(folder)
        self._pretrained.source.save_code(folder)

    def model_key(self) -> str | None:
        if not self.capabilities.is_self_contained:
            return None
        model, ways = self.config.model, (has_4_bits(self), self._pretrained.merges_adapter)
        settings = self.config_values(), model.train_only, model.lora, self.options, self._tokenizer_key
        return cache.key_of(self.capabilities.code, self.capabilities.predicts_in_eval, settings, ways)

    def config_values(self) -> dict[str, Any]:
        """The model's config, without what says where and how it was stored."""
        stored = (of_transformers.SOURCE, "architectures", "dtype", "transformers_version")
        return {key: value for key, value in self.model_config.to_dict().items() if key not in stored}

    def startup_warnings(self, precision: str) -> list[str]:
        return self._pretrained.warnings(precision == "fp16" and self.overflows_fp16)
