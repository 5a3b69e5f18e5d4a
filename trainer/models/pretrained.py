"""A pretrained model's way through a run: its config, its weights, its adapters and its export."""

import copy
import json
import logging
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from torch import nn
from transformers.activations import NewGELUActivation

from samestep.compat import of_transformers
from samestep.configs import Refusal, did_you_mean
from samestep.trainer.models import attention, balancing, families, lora, nf4, weights
from samestep.trainer.models.files import Pretrained, Provenance, download_bars_only
from samestep.wording import listed

log = logging.getLogger(__name__)

DTYPE_KEYS = ("dtype", "torch_dtype")
#: What a task fits to its data. A run's own config has these as they were fitted, so overrides no longer apply.
_FITTED = ("vocab_size", "pad_token_id", "num_labels", "id2label", "label2id", "problem_type", "tie_word_embeddings")


class Owner(Protocol):
    """What the task that holds the model decides. Its methods default to those of `PretrainedModel`."""

    @property
    def auto_class(self) -> Any: ...
    @property
    def model_config(self) -> Any: ...
    def without_weights(self) -> nn.Module: ...
    def load_pretrained(self, files: Pretrained, config: Any) -> nn.Module: ...
    def trained_in_full(self, model: Any) -> list[str]: ...


class PretrainedModel:
    def __init__(self, source: Provenance, owner: Owner, *, has_task_head: bool) -> None:
        """Without a task head, as for generation, all weights are expected in the checkpoint."""
        self.source, self._owner, self._has_task_head = source, owner, has_task_head
        self._fresh: Sequence[str] = ()  # the parameters that the pretrained checkpoint lacks

    @property
    def _stored(self) -> dict[str, bool] | None:
        return self.source.restored.parameters if self.source.restored else None

    @property
    def merges_adapter(self) -> bool:
        """Whether the model to start from is an adapter, which is merged into its base model in fp32."""
        return bool(not self.source.restored and self.source.files.base and self.source.settings.lora.merge)

    def download(self, accepts_changes: bool) -> None:
        if self._stored is None:
            self.source.files.download()
        if not (self.source.restored or accepts_changes):
            self.source.check_adapter("set run.accept_changes=true")

    def read_config(self, more_keys: Sequence[str]) -> Any:
        """The config as its source has it, with the user's overrides. Those may add `more_keys`."""
        files = self.source.files.holding("config.json")
        ignored = (*DTYPE_KEYS, *(_FITTED if self.source.restored else ()))
        asked = {key: value for key, value in self.source.settings.config.items() if key not in ignored}
        if asked.get("tie_word_embeddings") is False and weights.is_untied(files):
            del asked["tie_word_embeddings"]  # it would untie T5's encoder and decoder too
        config, unused = files.load(transformers.AutoConfig, return_unused_kwargs=True, **asked)
        if files.is_in_4_bits:  # the run's own files and its export do not hold bitsandbytes' layers
            nf4.require()
            vars(config).pop("quantization_config", None)
        config.update({key: unused.pop(key) for key in more_keys if key in unused})
        for key in asked.keys() & unused.keys():
            hint = did_you_mean(key, config.to_dict(), "model.config.")
            raise Refusal(f"model.config.{key} is not a setting of {config.model_type} models.{hint}")
        vars(config).pop("gradient_checkpointing", None)  # memory.recompute decides
        return config

    def check_family(self, config: Any, task: str) -> None:
        kind = self._owner.auto_class
        if type(config) not in of_transformers.models_of(kind) and not hasattr(config, "auto_map"):
            raise Refusal(
                f"{self.source.files.name} is a {config.model_type} model, which task {task} cannot train: "
                f"transformers has no {kind.__name__} for it. Change task or model.name."
            )

    def check_balancing(self, is_added: bool) -> None:
        """A classifier's own loss has no such term, whatever its checkpoint's config says."""
        config = self._owner.model_config
        is_meant = not self._has_task_head or "output_router_logits" in self.source.settings.config
        if is_meant and balancing.is_asked_for(config) and not (is_added or self.source.restored):
            raise Refusal(
                f"output_router_logits is on, but no load-balancing loss would be trained: for this task, "
                f"{config.model_type} models have none, or one in an unusual form. Set "
                "model.config.output_router_logits=false to go without it."
            )

    def grow_vocabulary(self, tokenizer: Any, split: str) -> None:
        """Add embeddings for added tokens. Only data that has them asks for it: many tokenizers have one to spare."""
        config = self._owner.model_config.get_text_config()
        if self.source.restored and len(tokenizer) > config.vocab_size:
            tokens = listed(tokenizer.convert_ids_to_tokens(range(config.vocab_size, len(tokenizer))))
            raise Refusal(
                f"data.{split} has added tokens that the run's data did not, so its model has no embeddings for them "
                f"(one of {tokens}). Remove them, or train with model.config.vocab_size={len(tokenizer)}."
            )
        config.vocab_size = max(config.vocab_size, len(tokenizer))

    def warnings(self, overflows: bool) -> list[str]:
        family = self._owner.model_config.model_type
        found = [f"{family} models are known to overflow in fp16. If steps are skipped, set precision=bf16 or fp32."]
        return found * overflows + [
            f"model.config.{key} has no effect. Set precision for the arithmetic, model.frozen_dtype for the weights "
            "that do not train, and model.export_dtype for the export."
            for key in self.source.settings.config.keys() & DTYPE_KEYS
        ]

    def build(self) -> nn.Module:
        """The model to train, with its adapters."""
        owner, files, settings = self._owner, self.source.files, self.source.settings.lora
        if self.source.restored or torch.get_default_device().type == "meta":  # weights come later, or are not needed
            model: Any = owner.without_weights()
        elif files.base and not settings.merge:
            if not settings.rank:
                raise Refusal(
                    "model.lora.merge is false, so the adapter is trained further. Set model.lora.rank to its rank."
                )
            adapted = lora.with_adapter(owner.load_pretrained(files.base, owner.model_config), files.folder())
            model = lora.carry_on(adapted, settings, owner.trained_in_full(adapted.get_base_model()))
        else:
            model = owner.load_pretrained(files, owner.model_config)
        families.ready_for_training(model)
        for name, module in list(model.named_modules()):
            if type(module) is NewGELUActivation:  # the same function as one kernel, not eight
                model.set_submodule(name, nn.GELU("tanh"))
        if settings.rank:
            from samestep.compat import of_peft  # which imports peft

            if not hasattr(model, "peft_wrapper"):
                lora.attach(model, settings, owner.trained_in_full(model), self._stored)
            of_peft.avoid_copies(model)
        if self._stored is not None:
            weights.conform(model, self._stored)
        attention.choose_for_each_pass(model)
        return model.train()  # type: ignore[no-any-return]

    def load_export(self, accepts_changes: bool) -> nn.Module:
        if not accepts_changes:
            self.source.check_adapter("the run's checkpoints/ and base/")
        model = self._owner.load_pretrained(self.source.files, self._owner.model_config)
        attention.choose_for_each_pass(model)
        return model

    def skeleton(self) -> nn.Module:
        source, config = self.source, copy.deepcopy(self._owner.model_config)
        if source.files.remote_code and (source.restored is None or source.origin is None):
            config.name_or_path = str(source.named.root.folder())  # where its code lies, unless the run has kept that
        model = weights.skeleton(self._owner.auto_class, source.files, config)
        if source.restored is None:
            weights.untie_own_head(model, source.files)
        model.maps_its_files = not self.merges_adapter  # for the plan of host memory
        return model.float() if self.merges_adapter else model  # type: ignore[no-any-return]

    def load(self, files: Pretrained, config: Any) -> nn.Module:
        """The model of `files`. An adapter is merged into its base model."""
        if files.base:
            base = self._owner.load_pretrained(files.base, config)
            nf4.use_published(base.requires_grad_(False))
            nf4.dequantise(base)
            lora.merge_each(adapted := lora.with_adapter(base, files.folder(weights=True)), lambda _: None)
            model = lora.merged(adapted)
            vars(model).pop("peft_config", None)
            return model.requires_grad_(True)  # type: ignore[no-any-return]
        model, fresh = weights.with_weights(self._owner.auto_class, files, config)
        if files == self.source.files and self.source.restored is None:
            self._fresh = fresh
            self._check_fresh(model)
        return model  # type: ignore[no-any-return]

    def _check_fresh(self, model: Any) -> None:
        """A new head is what users expect. New weights anywhere else undo some of the pretraining."""
        usual, allowed = (*self.head(model), "masked_spec_embed"), self.source.settings.new_weights
        lost = [name for name in self._fresh if not any(f".{part}." in f".{name}." for part in usual)]
        lost = [name for name in lost if not any(fnmatch(name, f"*{each}*") for each in allowed)]
        if expected := [name for name in self._fresh if name not in lost]:
            log.info("Newly initialised: %s", listed(expected))
        if lost:
            owners = dict.fromkeys(re.sub(r"\d+", "*", name.rpartition(".")[0] or name) for name in lost)
            raise Refusal(
                f"These weights would start from random values, because {self.source.files.name} lacks them or has "
                f"them in another size: {listed(lost)}. Check model.config, and that the model suits the task. If "
                f"they are meant to be new, set model.new_weights={json.dumps(list(owners))}."
            )

    def head(self, model: Any) -> list[str]:
        """The modules that a task adds to a pretrained model: the head, and a pooler, which few checkpoints have."""
        if not self._has_task_head:
            return []
        poolers = [name for name, _ in model.named_modules() if f".{name}".endswith(".pooler")]
        if model.base_model is model:
            return poolers
        heads = [n for n, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
        if self._owner.auto_class.__name__.endswith("LM"):  # most checkpoints have that head
            return [head for head in heads if any(name.startswith(f"{head}.") for name in self._fresh)]
        return heads + poolers

    def grown_embeddings(self, model: Any) -> list[str]:
        if self._stored is not None or model.main_input_name != "input_ids":  # a checkpoint says itself what trains
            return []
        configs = self._owner.model_config, self.source.files.root.load(transformers.AutoConfig)
        if len({getattr(config.get_text_config(), "vocab_size", None) for config in configs}) == 1:
            return []
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        return [name for name, module in model.named_modules() if module in layers]

    def export(self, model: Any, folder: Path, peft_task: str | None) -> None:
        """Write the weights as transformers would or, of adapters that are not merged, as peft would."""
        settings, config = self.source.settings.lora, copy.deepcopy(self._owner.model_config)
        for key in families.quirks(config).config_while_training:
            setattr(model.config, key, getattr(config, key))
        if not settings.rank or settings.merge:
            with download_bars_only():
                weights.save(lora.merged(model.peft_wrapper) if settings.rank else model, folder)
            return
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        self.source.save_origin(folder)
        lora.save_adapter(model, peft_task, self.source.base_of_adapter(), folder)
