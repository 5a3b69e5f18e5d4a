"""Speech recognition with connectionist temporal classification."""

import hashlib
import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, Pretrained, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.audio import acoustic, vocabulary
from samestep.trainer.tasks.audio.listening import Listening
from samestep.trainer.tasks.text import overlap as text_scores

log = logging.getLogger(__name__)


class CTC(Listening):
    self_contained = True
    takes_template = False
    auto_class = transformers.AutoModelForCTC
    metric_names = ("wer", "cer")
    has_plain_path = True

    @dataclass(frozen=True)
    class Options:
        vocabulary: Literal["keep", "extend", "rebuild"] = option(
            "extend", "`extend` adds the training data's new characters; `rebuild` has only the data's."
        )
        language: str | None = option(None, "For MMS: the code, such as `fra`, of the vocabulary and adapter to use.")
        cache_encoder: bool | Literal["auto"] = option(
            "auto",
            "Run frozen parts once per clip. `auto`: where exact, but not for a stream. "
            "`true`: also turn off their dropout and masks.",
        )

    @property
    def one_at_a_time(self) -> bool:  # type: ignore[override]
        return not acoustic.takes_padding(self.model_config)

    def load_tokenizer(self) -> Any:
        tokenizer, code = super().load_tokenizer(), self.options.language
        if code in vocabulary.languages(tokenizer):
            tokenizer.set_target_lang(code)
            tokenizer.init_kwargs["target_lang"] = code
        return tokenizer

    @cached_property
    def language(self) -> str | None:
        """The language of a model that has an adapter and a head for each."""
        code, codes = self.options.language, vocabulary.languages(self.given_tokenizer)
        if code and codes and code not in codes:
            raise Refusal(
                f"options.language is {code!r}, which the model lacks.{kit.did_you_mean(code, codes)} "
                "For a new language, leave it out and set options.vocabulary=rebuild."
            )
        if len(codes) > 1 and not code and not self.restored_from and not self.rebuilds:
            raise Refusal(
                f"{self.files.name} has {len(codes)} languages, and has to be told which. Set options.language, such "
                f"as {self.given_tokenizer.target_lang}. For a new language, set options.vocabulary=rebuild."
            )
        return str(self.given_tokenizer.target_lang) if codes else None

    @cached_property
    def language_adapter(self) -> Path | None:
        """The language's adapter, or None if the model's own weights are those to start from."""
        if self.restored_from or not self.language or not getattr(self.pretrained_config, "adapter_attn_dim", None):
            return None
        file = self.files.root.file(name := f"adapter.{self.language}.safetensors")
        if not file and self.language != super().load_tokenizer().target_lang:
            raise Refusal(
                f"{self.files.name} lacks {name}, and its own weights are for another language. Add that file."
            )
        return file

    def fetch_files(self, splits: Sequence[Split]) -> None:
        super().fetch_files(splits)
        if self.language_adapter:
            log.info("Using the adapter and the head for %s.", self.language)

    def startup_warnings(self, precision: str) -> list[str]:
        found = super().startup_warnings(precision)
        if self.options.language and not self.language and not self.restored_from:
            found.append("This model has one vocabulary, so options.language has no effect.")
        return found

    @cached_property
    def given_tokenizer(self) -> Any:
        """The model's tokenizer, or None if it was only pretrained on audio."""
        self.files.folder()  # a model that cannot be fetched is not one without a tokenizer
        try:
            return self.load_tokenizer()
        except (Refusal, TypeError):
            if self.options.vocabulary == "keep":
                raise Refusal(f"{self.files.name} has no vocabulary to keep. Set options.vocabulary=rebuild.") from None
            return None

    @property
    def rebuilds(self) -> bool:
        return self.restored_from is None and (self.options.vocabulary == "rebuild" or self.given_tokenizer is None)

    @cached_property
    def tokenizer(self) -> Any:
        given = self.given_tokenizer
        if given is not None and not vocabulary.is_by_character(given):
            if self.rebuilds:
                raise Refusal(f"{self.files.name} writes word pieces, not characters. Set options.vocabulary=keep.")
            return given
        is_settled = self.restored_from or self.options.vocabulary == "keep" or not self.config.data.train
        if is_settled and not self.rebuilds:
            return given
        spell = vocabulary.Speller(() if self.rebuilds else given.get_vocab())
        split = (lambda text: text.replace(" ", "")) if self.rebuilds else given.tokenize
        key = ["symbols", [] if self.rebuilds else sorted(given.get_vocab())]
        found = list(self.count_values("train", key, lambda row: split(spell(row.text(self.target)))))
        if self.rebuilds:
            return vocabulary.rebuilt(found)
        if new := [character for character in found if character not in given.get_vocab()]:
            log.info("The vocabulary grows by %d characters: %s", len(new), "".join(new[:40]))
        return vocabulary.extended(given, found, 0 if self.language_adapter else self.pretrained_config.vocab_size)

    @cached_property
    def spell(self) -> vocabulary.Speller:
        return vocabulary.Speller(self.tokenizer.get_vocab())

    @cached_property
    def blank(self) -> int:
        return int(getattr(self.model_config, "blank_token_id", self.model_config.pad_token_id))

    def configure(self, config: Any) -> None:
        if self.tokenizer is not self.given_tokenizer or self.language_adapter:
            config.vocab_size = max(self.tokenizer.get_vocab().values()) + 1
        if vocabulary.is_by_character(self.tokenizer):
            config.pad_token_id = self.tokenizer.pad_token_id  # the blank

    def load_pretrained(self, files: Pretrained, config: Any) -> nn.Module:
        is_as_published = self.tokenizer is self.given_tokenizer and not self.language_adapter
        if self.restored_from or is_as_published or files != self.files:
            return super().load_pretrained(files, config)
        if self.pretrained_config.vocab_size is None:  # it was published without a head
            return super().load_pretrained(files, config)
        model: Any = super().load_pretrained(files, self.pretrained_config)
        if self.language_adapter:
            tensors = load_file(self.language_adapter)
            model.lm_head = nn.Linear(model.lm_head.in_features, len(tensors["lm_head.bias"]))
            model.load_state_dict(tensors, strict=False, assign=True)
        old, head = model.lm_head, nn.Linear(model.lm_head.in_features, config.vocab_size)
        nn.init.normal_(head.weight, std=config.initializer_range)
        nn.init.zeros_(head.bias)
        if not self.rebuilds:
            head.weight.data[: old.out_features], head.bias.data[: old.out_features] = old.weight.data, old.bias.data
        model.lm_head = head
        model.config.update({"vocab_size": config.vocab_size, "pad_token_id": config.pad_token_id})
        return model  # type: ignore[no-any-return]

    def trained_in_full(self, model: Any) -> list[str]:
        """An exported LoRA is loaded onto the default language's weights, so it has to hold this language's."""
        own = [name for name, _ in model.named_modules() if name.endswith(".adapter_layer") and self.language_adapter]
        return super().trained_in_full(model) + own

    def model(self) -> nn.Module:
        if self.options.cache_encoder is True and self.one_at_a_time:
            raise Refusal(f"options.cache_encoder is for wav2vec2 and its kin, not {self.model_config.model_type}.")
        return super().model()

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [[self._clip(row, split)] for row in rows]

    def _clip(self, row: Row, split: Split) -> Encoded:
        rate = self.extractor.sampling_rate
        clip = self.clip_of(row, self.config.data.inputs[0])
        audio, counts = clip.fields["audio"], clip.counts
        length = self.duration(audio)
        frames = acoustic.frames_of(self.skeleton, self._input_length(audio)) if len(audio) > rate // 50 else 0
        if frames < 1:
            raise BadRow(f"has a clip of {length}, too short for the model to make a frame of.")
        fields: dict[str, Any] = {"audio": audio, "frames": frames}
        if split == "test":
            return Encoded(fields, Size(frames), counts, warnings=clip.warnings)

        text = self.spell(row.text(self.target))
        labels, unknown = self._symbols(text)
        if self.blank in labels:
            blank = self.tokenizer.convert_ids_to_tokens(self.blank)
            counts |= self.leave_out("control_tokens", f"has {blank} in its text, which is CTC's blank.")
            labels = [label for label in labels if label != self.blank]
        if unknown and split == "train":
            raise BadRow(f"has {unknown!r}, which the vocabulary lacks. Set options.vocabulary=extend.")
        # A blank has to come between two equal symbols.
        needed = len(labels) + sum(a == b for a, b in itertools.pairwise(labels))
        if frames < needed:
            raise BadRow(f"has a clip of {length}, or {frames} frames, but CTC needs {needed} for its transcript.")
        fields |= {"labels": np.array(labels, dtype=np.int32), "reference": self._written(text)}
        counts |= kit.TokenCounts(tokens=len(labels), unknown=len(unknown)).as_counts()
        return Encoded(fields, Size(frames), counts, warnings=clip.warnings)

    def _written(self, text: str) -> str:
        """The text as a prediction that is right would read. The tokenizer joins some symbols to their neighbours."""
        if not vocabulary.is_by_character(self.tokenizer):
            return text
        symbols = "".join(self.tokenizer.tokenize(text))
        return " ".join(symbols.replace(self.tokenizer.word_delimiter_token, " ").split())

    def _symbols(self, text: str) -> tuple[list[int], str]:
        """The symbols' numbers, and the characters that have none."""
        tokenizer = self.tokenizer
        if not vocabulary.is_by_character(tokenizer):
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            return ids, "?" * ids.count(tokenizer.unk_token_id)
        ids = tokenizer.convert_tokens_to_ids(symbols := tokenizer.tokenize(text))
        unknown = (symbol for symbol, id in zip(symbols, ids, strict=True) if id == tokenizer.unk_token_id)
        return ids, "".join(symbol for symbol in unknown if symbol != tokenizer.unk_token)

    def _input_length(self, audio: Any) -> int:
        features = self.features(audio)
        name = self.extractor.model_input_names[0]
        if "attention_mask" in features:
            return int(features["attention_mask"].sum())
        return int(features[name].shape[-1 if name == "input_values" else 1])

    def collate(self, examples: list[Any]) -> Any:
        clips = [self.features(example["audio"]) for example in examples]
        samples = [len(example["audio"]) for example in examples]
        inputs = dict(*clips) if self.one_at_a_time else acoustic.padded_inputs(clips)
        batch: dict[str, Any] = {"inputs": inputs, "samples": samples, "frames": [e["frames"] for e in examples]}
        batch["names"] = [
            hashlib.sha256(clip[self.extractor.model_input_names[0]].numpy().tobytes()).hexdigest()[:32]
            for clip in clips
        ]
        if "labels" in examples[0]:
            labels = [example["labels"] for example in examples]
            batch |= {"labels": kit.pad(labels, 0), "lengths": [len(row) for row in labels]}
        return batch

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self._loss(self._logits(model, batch), batch)

    def predict(self, model: Any, batch: Any) -> list[Any]:
        return self._decode(self._logits(model, batch), batch)

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, list[Any]]:
        logits = self._logits(model, batch)
        return self._loss(logits, batch), self._decode(logits, batch)

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        both = predictions, dataset.column("reference")
        return text_scores.error_rates(*([self.spell.in_one_case(self.spell(text)) for text in each] for each in both))

    def _logits(self, model: Any, batch: Any) -> Tensor:
        asked, is_streamed = self.options.cache_encoder, self.config.data.stream  # its outputs would fill the disk
        return acoustic.logits_of(model, batch, asked is True if self.plain_path or is_streamed else asked)

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        clips = zip(self._logits(model, batch), batch["frames"], strict=True)
        return [torch.stack([logits[:frames].sum(dim=0) for logits, frames in clips]).sum(dim=0)]

    def _loss(self, logits: Tensor, batch: Any) -> Tensor:
        """Each clip's loss is divided by the length of its transcript."""
        # CTC adds up logs over the whole clip. In fp32 its gradient would keep only four or five digits.
        scores = logits.log_softmax(dim=-1, dtype=torch.float64).transpose(0, 1)
        mean = F.ctc_loss(scores, batch["labels"], batch["frames"], batch["lengths"], self.blank, reduction="mean")
        return mean * len(batch["frames"])

    def _decode(self, logits: Tensor, batch: Any) -> list[Any]:
        # Each tokenizer of a CTC model merges repeats and drops blanks itself.
        skip = not vocabulary.is_by_character(self.tokenizer)
        rows = zip(logits.argmax(dim=-1).tolist(), batch["frames"], strict=True)
        return [self.tokenizer.decode(ids[:frames], skip_special_tokens=skip) for ids, frames in rows]

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        clip = f"[{self.duration(example['audio'])} of audio, {example['frames']} frames]"
        return [(clip, False), ("".join(self.tokenizer.convert_ids_to_tokens(example["labels"].tolist())), True)]

    def export(self, model: Any, folder: Path) -> None:
        super().export(model, folder)
        if vocabulary.languages(self.tokenizer) and (weights := folder / "model.safetensors").exists():
            # from_pretrained(target_lang=...) reads these from a file of their own.
            own = {
                name: value for name, value in load_file(weights).items() if re.search("adapter_layer|lm_head", name)
            }
            save_file(own, folder / f"adapter.{self.language}.safetensors")

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        return {"prediction": prediction, "target": example["reference"]}

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        if vocabulary.is_by_character(self.tokenizer) and self.extractor.model_input_names[0] == "input_values":
            transformers.Wav2Vec2Processor(self.extractor, self.tokenizer).save_pretrained(folder)
        elif self.model_config.model_type == "wav2vec2-bert":
            transformers.Wav2Vec2BertProcessor(self.extractor, self.tokenizer).save_pretrained(folder)
