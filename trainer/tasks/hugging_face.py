"""Tasks whose model and tokenizer come from transformers."""

import contextlib
import copy
import json
import logging
import re
import shutil
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.activations import NewGELUActivation

from samestep.compat import of_transformers
from samestep.configs import Refusal, Split, did_you_mean
from samestep.data import cache
from samestep.data.sources.prepared import Prepared
from samestep.data.sources.stream import StreamedTable
from samestep.trainer.models import attention, balancing, families, lora, nf4, packed, tokenizing, weights
from samestep.trainer.models.files import Pretrained, download_bars_only
from samestep.trainer.tasks.model import has_4_bits, overflows_fp16
from samestep.trainer.tasks.table import TableTask
from samestep.trainer.tasks.task import is_built_in, overrides
from samestep.wording import listed

log = logging.getLogger(__name__)

_ORIGIN = "origin.json"
_ADDED = "rows have tokens that the checkpoint has no embeddings for"
#: What a task fits to its data. A run's own config has these as they were fitted, so overrides no longer apply.
_FITTED = ("vocab_size", "pad_token_id", "num_labels", "id2label", "label2id", "problem_type", "tie_word_embeddings")
_DTYPE = ("dtype", "torch_dtype")
#: In eval mode RWKV rescales its weights, which a checkpoint would then hold, and overwrites its state in place.
_WHILE_TRAINING = {"rwkv": {"rescale_every": 0, "use_cache": False}}


class HuggingFaceTask(TableTask):
    """It loads `model.name` with its tokenizer, applies `model.lora`, and exports as transformers or peft would."""

    auto_class: Any  # such as transformers.AutoModelForCausalLM
    peft_task: str | None = None  # peft's name for that, such as "CAUSAL_LM", if it has one
    config_keys: tuple[str, ...] = ()  # that `model.config` may hold although the model's config lacks them
    #: A method (model, batch) that gives a value for each row from the untrained model, for `example["precomputed"]`.
    precompute: Callable[[Any, Any], Any] | None = None
    #: A method (examples, share) that gives what `collate` does, but with the model's inputs `packed`.
    pack: Callable[[list[Any], float], Any] | None = None
    _fresh: Sequence[str] = ()  # the parameters that the pretrained checkpoint lacks
    _longest_row = 0  # of the splits that have been opened, with what is generated for it

    @property
    def narrows_frozen(self) -> bool:  # type: ignore[override]
        return not overrides(self, "after_step")

    @cached_property
    def overflows_fp16(self) -> bool:  # type: ignore[override]
        return overflows_fp16(self.pretrained_config)

    @property
    def one_at_a_time(self) -> bool:  # type: ignore[override]
        """LongRoPE changes its frequencies for a whole pass when one row of it is long."""
        rope = getattr(self.pretrained_config.get_text_config(), "rope_parameters", None) or {}
        longest = min(self._longest_row or self.max_length, self.max_length)
        return rope.get("rope_type") == "longrope" and longest > rope["original_max_position_embeddings"]

    def configure(self, config: Any) -> None:
        """Fit the model's config to the data. Not called for a config that a run has saved."""

    @cached_property
    def _named(self) -> Pretrained:
        """What `model.name` points to."""
        model = self.config.model
        if model.name is None:
            raise Refusal("model.name is not set. Give a hub id or a folder.")
        return Pretrained(Path(model.name).expanduser().as_posix(), model.revision, model.remote_code)

    @property
    def files(self) -> Pretrained:
        """Where the config and the tokenizer come from."""
        if self.restored_from is None:
            return self._named
        return Pretrained(str(self.restored_from.folder), remote_code=self.config.model.remote_code)

    @property
    def _stored(self) -> dict[str, bool] | None:
        return self.restored_from.parameters if self.restored_from else None

    def fetch_files(self, splits: Sequence[Split]) -> None:
        super().fetch_files(splits)
        if self._stored is not None:
            return
        self.files.download()
        if self.restored_from is None and not self.config.run.accept_changes and self._base_has_changed():
            raise Refusal(
                f"The adapter {self.files.name} was trained on other weights than {self.files.root.name} has now. "
                "Restore those weights, or set run.accept_changes=true."
            )

    def _base_has_changed(self) -> bool:
        file = self.files.folder() / _ORIGIN
        return (
            bool(self.files.base and file.exists())
            and json.loads(file.read_bytes())["base"]["sha256"] != self.files.root.checksum()
        )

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
        files = self.files.holding("config.json")
        ignored = (*_DTYPE, *(_FITTED if self.restored_from else ()))
        asked = {key: value for key, value in self.config.model.config.items() if key not in ignored}
        if asked.get("tie_word_embeddings") is False and weights.is_untied(files):
            del asked["tie_word_embeddings"]  # it would untie T5's encoder and decoder too
        config, unused = files.load(transformers.AutoConfig, return_unused_kwargs=True, **asked)
        if files.is_in_4_bits:  # the run's own files and its export do not hold bitsandbytes' layers
            nf4.require()
            vars(config).pop("quantization_config", None)
        config.update({key: unused.pop(key) for key in self.config_keys if key in unused})
        for key in asked.keys() & unused.keys():
            hint = did_you_mean(key, config.to_dict(), "model.config.")
            raise Refusal(f"model.config.{key} is not a setting of {config.model_type} models.{hint}")
        vars(config).pop("gradient_checkpointing", None)  # memory.recompute decides
        return config

    @cached_property
    def model_config(self) -> Any:
        if (models := of_transformers.models_of(getattr(self, "auto_class", None))) is None:
            raise Refusal(f"{type(self).__name__} needs an Auto class of transformers, as in `auto_class = AutoModel`.")
        config = copy.deepcopy(self.pretrained_config)
        if type(config) not in models and not hasattr(config, "auto_map"):
            raise Refusal(
                f"{self.files.name} is a {config.model_type} model, which task {self.config.task} cannot train: "
                f"transformers has no {self.auto_class.__name__} for it. Change task or model.name."
            )
        if self.restored_from is None:
            self.configure(config)
        return config

    @cached_property
    def balances_experts(self) -> bool:
        """Whether the step adds the load-balancing loss of a mixture of experts, as the model's own loss would."""
        config = self.model_config
        if not balancing.is_asked_for(config) or overrides(self, "step_loss"):
            return False
        kind = of_transformers.models_of(self.auto_class).get(type(config), None)
        return kind is not None and balancing.has_usual_loss(kind, config)

    def dataset(self, split: Split) -> Any:
        if split == "train":
            families.check(self.pretrained_config, self.config.batch.together)
            self._check_balancing()
        dataset = super().dataset(split)
        if dataset is not None:
            is_known = isinstance(dataset, Prepared)
            longest = int((dataset.index[:, 0] + dataset.index[:, 2]).max()) if is_known else self.max_length
            self._longest_row = max(self._longest_row, longest)
        if dataset is not None and self._may_have_added_tokens(dataset):
            self._grow_vocabulary(split)
        return dataset

    def _check_balancing(self) -> None:
        """A classifier's own loss has no such term, whatever its checkpoint's config says."""
        is_asked = hasattr(self, "generate") or "output_router_logits" in self.config.model.config
        if is_asked and balancing.is_asked_for(self.model_config) and not (self.balances_experts or self.restored_from):
            raise Refusal(
                "output_router_logits is on, but no load-balancing loss would be trained: for this task, "
                f"{self.model_config.model_type} models have none, or one in an unusual form. Set "
                "model.config.output_router_logits=false to go without it."
            )

    def _may_have_added_tokens(self, dataset: Any) -> bool:
        """A stream may yet bring any token, if the task counts tokens at all."""
        if not isinstance(dataset, StreamedTable):
            return bool(dataset.facts["counts"].get(_ADDED))
        return any(_ADDED in example.counts for example in dataset.some_examples(8))

    def _grow_vocabulary(self, split: Split) -> None:
        """Only where the data needs it. Some published tokenizers have a token more than their model, unused."""
        config = self.model_config.get_text_config()
        if self.restored_from and len(self.tokenizer) > config.vocab_size:
            tokens = listed(self.tokenizer.convert_ids_to_tokens(range(config.vocab_size, len(self.tokenizer))))
            raise Refusal(
                f"data.{split} has added tokens that the run's data did not, so its model has no embeddings for them "
                f"(one of {tokens}). Remove them, or train with model.config.vocab_size={len(self.tokenizer)}."
            )
        config.vocab_size = max(config.vocab_size, len(self.tokenizer))

    @cached_property
    def max_positions(self) -> int:
        """The longest sequence that the model takes."""
        return families.most(self.pretrained_config, "encoder")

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
        """From a text to the same without the tokens at its ends that the tokenizer is going to put there."""
        return tokenizing.without_tokens(tokenizing.around_a_text(self.tokenizer))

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

    def token_counts(self, ids: list[int], truncated: bool) -> dict[str, int]:
        """For `Encoded.counts`."""
        added = self._pads_with_added or max(ids, default=0) >= self.known_tokens
        return {"truncated": truncated, "tokens": len(ids), "unknown": ids.count(self._unknown), _ADDED: added}

    @cached_property
    def known_tokens(self) -> int:
        """Tokens from this id on make the embeddings grow."""
        return int(getattr(self.pretrained_config.get_text_config(), "vocab_size", None) or len(self.tokenizer))

    @cached_property
    def _pads_with_added(self) -> bool:
        return bool(self.tokenizer.pad_token_id >= self.known_tokens)

    @cached_property
    def _unknown(self) -> int:
        unknown = self.tokenizer.unk_token_id  # GPT-2 never needs one, and gives the name to its end token
        return -1 if unknown in (None, self.tokenizer.eos_token_id) else int(unknown)

    def model(self) -> nn.Module:
        settings = self.config.model.lora
        if self.restored_from or torch.get_default_device().type == "meta":  # the weights come later, or are not needed
            model: Any = self.without_weights()
        elif self.files.base and not settings.merge:
            if not settings.rank:
                raise Refusal(
                    "model.lora.merge is false, so the adapter is trained further. Set model.lora.rank to its rank."
                )
            adapted = lora.with_adapter(self.load_pretrained(self.files.base, self.model_config), self.files.folder())
            model = lora.carry_on(adapted, settings, self.trained_in_full(adapted.get_base_model()))
        else:
            model = self.load_pretrained(self.files, self.model_config)
        model.config.update(_WHILE_TRAINING.get(model.config.model_type, {}))
        families.keep(model)
        for name, module in list(model.named_modules()):
            if type(module) is NewGELUActivation:  # the same function as one kernel, not eight
                model.set_submodule(name, nn.GELU("tanh"))
        if settings.rank and not hasattr(model, "peft_wrapper"):
            lora.attach(model, settings, self.trained_in_full(model), self._stored)
        if settings.rank:
            from samestep.compat import of_peft  # which imports peft

            of_peft.add_in_one_product(model)
        if self._stored is not None:
            weights.conform(model, self._stored)
        return self._with_attention(model).train()

    def forward(self, model: Any, inputs: dict[str, Any]) -> Any:
        """The model's output, with no cache of keys and values."""
        with packed.packed_backbone(model, inputs["packing"]) if "packing" in inputs else contextlib.nullcontext():
            return model(**inputs, **({"use_cache": False} if getattr(model.config, "use_cache", False) else {}))

    def packed(self, inputs: dict[str, Any], share: float) -> dict[str, Any]:
        """For `pack`: inputs that are padded on the right, marked so that `forward` and `token_loss` pack them."""
        return packed.with_packing(inputs, share, families.unnumbered(self.pretrained_config))

    def without_weights(self) -> nn.Module:
        config = copy.deepcopy(self.model_config)
        if self.files.remote_code and (self.restored_from is None or self._origin is None):
            config.name_or_path = str(self._named.root.folder())  # where its code lies, unless the run has kept that
        model = weights.skeleton(self.auto_class, self.files, config)
        if self.restored_from is None:
            weights.untie_own_head(model, self.files)
        model.maps_its_files = not self._merges_adapter  # for the plan of host memory
        if self._merges_adapter:
            model.float()
        return model  # type: ignore[no-any-return]

    @property
    def _merges_adapter(self) -> bool:
        """Whether the model to start from is an adapter, which is merged into its base model in fp32."""
        return bool(not self.restored_from and self.files.base and self.config.model.lora.merge)

    def load_pretrained(self, files: Pretrained, config: Any) -> nn.Module:
        """The model of `files`. An adapter is merged into its base model."""
        if files.base:
            base = self.load_pretrained(files.base, config)
            nf4.pack_published(base.requires_grad_(False))
            nf4.unpack(base)
            lora.merge_each(adapted := lora.with_adapter(base, files.folder(weights=True)), lambda _: None)
            model = lora.merged(adapted)
            vars(model).pop("peft_config", None)
            return model.requires_grad_(True)  # type: ignore[no-any-return]
        model, fresh = weights.with_weights(self.auto_class, files, config)
        if files == self.files and self.restored_from is None:
            self._fresh = fresh
            self._report_fresh(model, fresh)
        return model  # type: ignore[no-any-return]

    def _report_fresh(self, model: Any, fresh: list[str]) -> None:
        """A new head is what users expect. New weights anywhere else undo some of the pretraining."""
        usual = (*self._head(model), "masked_spec_embed")
        lost = [name for name in fresh if not any(f".{part}." in f".{name}." for part in usual)]
        lost = [name for name in lost if not any(fnmatch(name, f"*{each}*") for each in self.config.model.new_weights)]
        if expected := [name for name in fresh if name not in lost]:
            log.info("Newly initialised: %s", listed(expected))
        if lost:
            owners = dict.fromkeys(re.sub(r"\d+", "*", name.rpartition(".")[0] or name) for name in lost)
            raise Refusal(
                f"These weights would start from random values, because {self.files.name} lacks them or has them in "
                f"another size: {listed(lost)}. Check model.config, and that the model suits the task. If they are "
                f"meant to be new, set model.new_weights={json.dumps(list(owners))}."
            )

    def _head(self, model: Any) -> list[str]:
        """The modules that a task adds to a pretrained model: the head, and a pooler, which few checkpoints have."""
        poolers = [name for name, _ in model.named_modules() if f".{name}".endswith(".pooler")]
        if model.base_model is model:
            return poolers
        heads = [n for n, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
        if self.auto_class.__name__.endswith("LM"):  # most checkpoints have that head
            return [head for head in heads if any(name.startswith(f"{head}.") for name in self._fresh)]
        return heads + poolers

    def trained_in_full(self, model: Any) -> list[str]:
        """What trains in full beside LoRA adapters."""
        return self._head(model) + self._grown_embeddings(model)

    def _grown_embeddings(self, model: Any) -> list[str]:
        if self._stored is not None or model.main_input_name != "input_ids":  # a checkpoint says itself what trains
            return []
        stored = self.files.root.load(transformers.AutoConfig).get_text_config()
        if getattr(self.model_config.get_text_config(), "vocab_size", None) == getattr(stored, "vocab_size", None):
            return []
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        return [name for name, module in model.named_modules() if module in layers]

    def load(self, folder: Path) -> nn.Module:
        if not self.config.run.accept_changes and self._base_has_changed():
            raise Refusal(
                f"The adapter in {folder} was trained on other weights than {self.files.root.name} has now. "
                "Restore those weights, or the run's checkpoints/ and base/."
            )
        return self._with_attention(self.load_pretrained(self.files, self.model_config))

    def _with_attention(self, model: nn.Module) -> nn.Module:
        attention.choose_for_each_pass(model)
        return model

    def export(self, model: Any, folder: Path) -> None:
        settings = self.config.model.lora
        self.save_preprocessing(folder)
        for key in _WHILE_TRAINING.get(model.config.model_type, ()):
            setattr(model.config, key, getattr(self.model_config, key))
        if not settings.rank or settings.merge:
            with download_bars_only():
                weights.save(lora.merged(model.peft_wrapper) if settings.rank else model, folder)
            return
        config = copy.deepcopy(self.model_config)
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        if self._origin:
            (folder / _ORIGIN).write_text(json.dumps(self._origin))
        base = self._origin["base"] if self._origin else self._named.reference(pinned=False)
        if Path(self._named.name).is_dir() and self.has_same_weights():  # it may have moved
            base = self._named.root.reference()
        lora.save_adapter(model, self.peft_task, base, folder)

    @cached_property
    def _origin(self) -> dict[str, Any] | None:
        """Which pretrained weights the run began with. Release 0.1 did not record it."""
        if self.restored_from is None:
            base = self._named.root.reference() | {"sha256": self._named.root.checksum()}
            return {"sha256": self._named.checksum(), "base": base}
        file = self.restored_from.folder / _ORIGIN
        return dict(json.loads(file.read_bytes())) if file.exists() else None

    def has_same_weights(self) -> bool:
        try:
            return self._origin is not None and self._origin["sha256"] == self._named.checksum()
        except Refusal:
            return False

    def save_preprocessing(self, folder: Path) -> None:
        """All but the weights. It goes into the export, and into the run's own files."""
        self.model_config.save_pretrained(folder)
        if self.tokenizer is not None:
            tokenizing.save(self.tokenizer, folder)

    def save_assets(self, folder: Path) -> None:
        self.save_preprocessing(folder)
        (folder / _ORIGIN).write_text(json.dumps(self._origin))
        for code in self.files.root.folder().glob("*.py") if self.files.remote_code else ():
            shutil.copyfile(code, folder / code.name)

    def model_key(self) -> str | None:
        if not is_built_in(self):
            return None  # a user's subclass may build anything
        model = self.config.model
        ways = [way for way, is_so in {"nf4": has_4_bits(self), "merged": self._merges_adapter}.items() if is_so]
        return cache.key_of(
            type(self), self.config_values(), model.train_only, model.lora, self.options, self._tokenizer_key, *ways
        )

    def config_values(self) -> dict[str, Any]:
        """The model's config, without what says where and how it was stored."""
        stored = (of_transformers.SOURCE, "architectures", "dtype", "transformers_version")
        return {key: value for key, value in self.model_config.to_dict().items() if key not in stored}

    def startup_warnings(self, precision: str) -> list[str]:
        family, found = self.model_config.model_type, []
        if precision == "fp16" and self.overflows_fp16:
            found += [
                f"{family} models are known to overflow in fp16. If steps are skipped, set precision=bf16 or fp32."
            ]
        for key in self.config.model.config.keys() & _DTYPE:
            found += [
                f"model.config.{key} has no effect. Set precision for the arithmetic, model.frozen_dtype for the "
                "weights that do not train, and model.export_dtype for the export."
            ]
        return found
