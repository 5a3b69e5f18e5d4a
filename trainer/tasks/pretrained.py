"""Tasks whose model and tokenizer come from transformers."""

import copy
import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.initialization import no_init_weights

from samestep.configs.errors import Refusal, did_you_mean
from samestep.configs.schema import Split
from samestep.data import cache
from samestep.data.hub import ModelFiles
from samestep.trainer.tasks import lora
from samestep.trainer.tasks.hub import download_bars_only, plain_errors
from samestep.trainer.tasks.table import TableTask

log = logging.getLogger(__name__)


class PretrainedTask(TableTask):
    auto: Any  # the transformers Auto class
    _takes_lora = True

    def configure(self, config: Any) -> None:
        """Fit the model's config to the data. Not called for a config that a run has saved."""

    @cached_property
    def source(self) -> str:
        if self._home is None and self.config.model.name is None:
            raise Refusal("model.name is not set. Give a hub id or a folder.")
        return str(self._home or Path(str(self.config.model.name)).expanduser().as_posix())

    def folder(self, source: str | None = None, *, weights: bool = False) -> Path:
        """Where the files of `source` are, by default those of the task's model."""
        source, model = source or self.source, self.config.model
        revision = model.revision if source == model.name else None
        return ModelFiles(source, revision, self._trusted).folder(weights=weights)

    def _download(self, splits: Sequence[Split]) -> None:
        super()._download(splits)
        if (adapter := self.folder(weights=True) / lora.ADAPTER).exists():
            self.folder(json.loads(adapter.read_text())["base_model_name_or_path"], weights=True)

    def fetch(self, kind: Any, source: str | None = None, *, weights: bool = False, **arguments: Any) -> Any:
        folder = self.folder(source, weights=weights)
        with plain_errors(source or self.source), download_bars_only():
            return kind.from_pretrained(folder, trust_remote_code=self._trusted, **arguments)

    @property
    def _trusted(self) -> bool:
        return self.config.model.remote_code

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.fetch(transformers.AutoTokenizer)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Refusal(f"{self.source} has no tokenizer. Save the model's tokenizer into that folder.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        return tokenizer

    @cached_property
    def given_config(self) -> Any:
        """The config as its source has it, with the user's overrides."""
        overrides = self.config.model.config
        config, unused = self.fetch(transformers.AutoConfig, return_unused_kwargs=True, **overrides)
        for key in overrides.keys() & unused.keys():
            raise Refusal(
                f"model.config.{key} is not a setting of {config.model_type} models."
                + did_you_mean(key, config.to_dict(), "model.config.")
            )
        return config

    @cached_property
    def model_config(self) -> Any:
        config = copy.deepcopy(self.given_config)
        if type(config) not in self.auto._model_mapping and not hasattr(config, "auto_map"):
            raise Refusal(
                f"{self.source} is a {config.model_type} model, which task {self.config.task} cannot train: "
                f"transformers has no {self.auto.__name__} for it. Change task or model.name."
            )
        if self._home is None:
            self.configure(config)
        return config

    @cached_property
    def positions(self) -> int:
        """The longest sequence that the model takes."""
        config = self.given_config.get_text_config()
        stated = getattr(config, "max_position_embeddings", None) or 0
        if any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
            stated -= config.pad_token_id + 1  # they number positions from after the padding index
        return stated if stated > 0 else 2**30

    @cached_property
    def max_length(self) -> int:
        return min(self.config.data.max_length, self.positions)

    def encoding(self) -> Any:
        return [self._tokenizer_key, self.positions]

    @cached_property
    def _tokenizer_key(self) -> str:
        tokenizer, backend = self.tokenizer, getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else json.dumps(tokenizer.get_vocab(), sort_keys=True)
        return cache.key_of(
            type(tokenizer), rules, tokenizer.special_tokens_map, getattr(tokenizer, "chat_template", None)
        )

    def fitted(self, most: int, **texts: list[str]) -> list[tuple[dict[str, Any], bool]]:
        """Each text, or pair, in at most `most` tokens, and whether it had to be cut."""
        # One token over the limit tells a text that is too long from one that just fits.
        encoded = self.tokenizer(**texts, truncation=True, max_length=most + 1)
        results = []
        for at, ids in enumerate(encoded["input_ids"]):
            tokens = {name: values[at] for name, values in encoded.items()}
            if len(ids) > most:
                one = {name: column[at] for name, column in texts.items()}
                tokens = self.tokenizer(**one, truncation=True, max_length=most)
            results.append((tokens, len(ids) > most))
        return results

    def tally(self, ids: list[int], cut: bool) -> dict[str, int]:
        return {"truncated": cut, "tokens": len(ids), "unknown": ids.count(self._unknown)}

    @cached_property
    def _unknown(self) -> int:
        unknown = self.tokenizer.unk_token_id  # GPT-2 never needs one, and gives the name to its end token
        return -1 if unknown in (None, self.tokenizer.eos_token_id) else int(unknown)

    def model(self) -> nn.Module:
        if self._home is None and torch.get_default_device().type != "meta":
            model: Any = self.pretrained(self.source, self.model_config)
        else:  # the weights will come from a checkpoint, or are not needed
            model = self.without_weights()
        for name, module in list(model.named_modules()):
            if type(module) is NewGELUActivation:  # the same function as one kernel, not eight
                model.set_submodule(name, nn.GELU("tanh"))
        if self.config.model.lora.rank:
            lora.attach(model, self.config.model.lora, self.whole_modules(model))
        return model  # type: ignore[no-any-return]

    def without_weights(self) -> nn.Module:
        config = copy.deepcopy(self.model_config)
        if self._trusted:  # where any code of its own lies
            config.name_or_path = str(self.folder(self.config.model.name))
        with plain_errors(self.source), no_init_weights():
            model = self.auto.from_config(config, dtype=torch.float32, trust_remote_code=self._trusted)
        model.tie_weights()
        return model  # type: ignore[no-any-return]

    def pretrained(self, source: str, config: Any) -> nn.Module:
        """The weights in fp32, whatever they were saved in."""
        settings = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
        settings["use_kernels"] = False  # kernels that replace layers fail on the mixed dtypes of autocast
        model, report = self.fetch(self.auto, source, weights=True, config=copy.deepcopy(config), **settings)
        fresh = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
        if fresh and self._home is None:
            log.info("Newly initialised: %s%s", ", ".join(fresh[:4]), f" ({len(fresh)} in all)" * (len(fresh) > 4))
        return model  # type: ignore[no-any-return]

    def whole_modules(self, model: Any) -> list[str]:
        """What trains in full beside LoRA adapters: the head, and a pooler, which few checkpoints have."""
        heads = [n for n, child in model.named_children() if child is not model.base_model and [*child.parameters()]]
        return heads + [name for name, _ in model.named_modules() if name.endswith(".pooler")]

    def load(self, folder: Path) -> nn.Module:
        if not (folder / lora.ADAPTER).exists():
            return self.pretrained(self.source, self.model_config)
        base = json.loads((folder / lora.ADAPTER).read_text())["base_model_name_or_path"]
        return lora.with_adapter(self.pretrained(base, self.model_config), folder)  # type: ignore[no-any-return]

    def export(self, model: Any, folder: Path) -> None:
        self._describe(folder)
        settings = self.config.model.lora
        if settings.rank and not settings.merge:
            base = Path(str(self.config.model.name)).expanduser()
            name = str(base.resolve()) if base.is_dir() else base.as_posix()
            lora.save_adapter(model, self.whole_modules(model), name, folder)
        else:
            with download_bars_only():
                (lora.merged(model) if settings.rank else model).save_pretrained(folder)

    def _model_key(self) -> str | None:
        if not type(self).__module__.startswith("samestep."):
            return None  # a user's subclass may build anything
        return cache.key_of(type(self), self.model_config.to_dict(), self.config.model, self.options)

    def _cautions(self, precision: str) -> list[str]:
        family = self.model_config.model_type
        if precision == "fp16" and any(name in family for name in ("t5", "gemma", "switch_transformers")):
            return [f"{family} models are known to overflow in fp16. If steps are skipped, set precision=bf16 or fp32."]
        return []

    def _describe(self, folder: Path) -> None:
        self.model_config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
