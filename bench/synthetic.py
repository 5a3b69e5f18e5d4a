"""Workloads that need no network and no data: models of published shapes with random weights, and generated rows."""

import json
import wave
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from workloads import AUTO_CLASSES, Workload  # isort: skip

_SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_IDS = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_SAMPLE_RATE = 16_000
_SPREAD = 0.8  # of the logarithm of a text's length


@dataclass(frozen=True)
class Synthetic:
    task: str
    family: str
    shape: dict[str, Any]  # where it differs from the family's default config
    batch: int
    lengths: tuple[int, int]  # the medians of input and target: in tokens, or in seconds and words
    lora: int | None = None

    def shallow(self) -> "Synthetic":
        """The same widths with two layers, which a CPU can run."""
        depths = [name for name in self.shape if name.endswith("_layers")]
        return replace(self, shape=self.shape | dict.fromkeys([*depths, "num_hidden_layers"], 2))

    def tiny(self) -> "Synthetic":
        """The same kind of job in a second, for trying the benchmark itself."""
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        own: dict[str, dict[str, Any]] = {
            "llama": {"num_key_value_heads": 1},
            "qwen3_moe": {"num_key_value_heads": 1, "moe_intermediate_size": 32, "num_experts": 4},
            "t5": {"d_ff": 32, "num_decoder_layers": 1},
            "wav2vec2": {"conv_dim": [8] * 7},
        }
        shape = self.shape | sizes | own.get(self.family, {}) | {"vocab_size": 32}
        return replace(self, shape=shape, batch=4, lengths=(2 if self.task == "ctc" else 12, 3))

    def write(self, folder: Path, rows: int, *, dropout: bool = True) -> Workload:
        """Save the model, its tokenizer and `rows` rows in `folder`."""
        config = transformers.AutoConfig.for_model(self.family, **self.shape | _IDS)
        if not dropout:
            config.update({key: 0.0 for key, value in config.to_dict().items() if "dropout" in key and value})
        torch.manual_seed(0)
        AUTO_CLASSES[self.task].from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
        if self.task == "ctc":
            _write_speech_processor(folder / "model")
        else:
            _word_tokenizer(config.vocab_size, ends=self.task != "causal_lm").save_pretrained(folder / "model")
        random = np.random.default_rng(0)
        with (folder / "rows.jsonl").open("w") as file:
            for row in range(rows):
                speech = self.task == "ctc"
                cells = self._clip(random, folder / f"{row}.wav") if speech else self._texts(random, config, row)
                file.write(json.dumps(cells) + "\n")
        column = "audio" if self.task == "ctc" else "text"
        return Workload(self.task, str(folder / "model"), "rows.jsonl", (column,), "target", self.batch, lora=self.lora)

    def _texts(self, random: np.random.Generator, config: Any, row: int) -> dict[str, str]:
        def text(median: int, longest: int) -> str:
            length = int(np.clip(random.lognormal(np.log(median), _SPREAD), 2, longest))
            return " ".join(f"w{word}" for word in random.integers(len(_SPECIAL), config.vocab_size, length))

        if self.task == "classification":
            return {"text": text(self.lengths[0], 511), "target": f"LABEL_{row % 2}"}
        return {"text": text(self.lengths[0], 384), "target": text(self.lengths[1], 127)}

    def _clip(self, random: np.random.Generator, path: Path) -> dict[str, str]:
        scale = random.uniform(0.4, 1.6)
        samples = random.normal(0, 3000, int(scale * self.lengths[0] * _SAMPLE_RATE)).astype("<i2")
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, _SAMPLE_RATE, 0, "NONE", ""))
            file.writeframes(samples.tobytes())
        words = ("".join(random.choice([*_LETTERS], 4)) for _ in range(max(int(scale * self.lengths[1]), 1)))
        return {"audio": path.name, "target": " ".join(words)}


def _word_tokenizer(size: int, *, ends: bool) -> Any:
    """The word w123 is token 123."""
    words = [*_SPECIAL.values(), *(f"w{index}" for index in range(len(_SPECIAL), size))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if ends:
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL)


def _write_speech_processor(folder: Path) -> None:
    symbols = [*_SPECIAL.values(), "<s>", "|", "'", *_LETTERS]
    (folder / "vocab.json").write_text(json.dumps({symbol: index for index, symbol in enumerate(symbols)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def _llama(vocabulary: int, width: int, inner: int, layers: int, heads: int, shared_heads: int) -> dict[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": shared_heads, "tie_word_embeddings": True}


# No published model, but experts and a large vocabulary.
_MOE = _llama(151_936, 1024, 3072, 8, 16, 4) | {
    "moe_intermediate_size": 512,
    "num_experts": 16,
    "num_experts_per_tok": 2,
}
_T5_BASE = {"hidden_size": 768, "d_ff": 3072, "num_hidden_layers": 12, "num_decoder_layers": 12}
_T5_BASE |= {"num_attention_heads": 12, "decoder_start_token_id": 0}

#: By the model whose shape each has. The lengths are like those of posts, instructions, abstracts and read speech.
SYNTHETIC = {
    "bert-base": Synthetic("classification", "bert", {}, 128, (120, 0)),
    "SmolLM2-360M": Synthetic("causal_lm", "llama", _llama(49_152, 960, 2560, 32, 15, 5), 64, (60, 60)),
    "Llama-3.2-1B-LoRA": Synthetic("causal_lm", "llama", _llama(128_256, 2048, 8192, 16, 32, 8), 64, (60, 60), 16),
    "Qwen3-MoE-small": Synthetic("causal_lm", "qwen3_moe", _MOE, 64, (60, 60)),
    "t5-base": Synthetic("seq2seq", "t5", _T5_BASE, 64, (200, 28)),
    "wav2vec2-base": Synthetic("ctc", "wav2vec2", {}, 16, (10, 27)),
}
