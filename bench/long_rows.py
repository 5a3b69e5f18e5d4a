"""What `samestep check` plans for long rows and big models of Llama 3.1's shapes. It needs no GPU and no weights.

Usage: python bench/long_rows.py
"""

import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from samestep.configs.load import load
from samestep.launch.check import check
from samestep.wording import show_bytes

SHAPES: dict[str, dict[str, Any]] = {
    "8B": {"intermediate_size": 14336},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
#: The model, the tokens of a row, the cards, the GiB of each, and the settings.
JOBS = [
    ("8B", 400_000, 1, 80, "model={frozen_dtype: nf4, lora: {rank: 32}}"),
    ("8B", 100_000, 1, 24, "model={frozen_dtype: nf4, lora: {rank: 32}}"),
    ("8B", 2**20, 8, 80, "optim.name=adamw"),
    ("8B", 2048, 2, 48, "optim.name=adamw8bit"),
    ("70B", 2048, 4, 24, "model={frozen_dtype: nf4, lora: {rank: 16}}"),
]


def planned(folder: str, model: str, tokens: int, cards: int, gib: int, setting: str) -> dict[str, Any]:
    shape = SHAPES[model] | {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 2**21}
    transformers.LlamaConfig(**shape, dtype="bfloat16").save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<s>": 1, "</s>": 2, "a": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    Path(folder, "rows.txt").write_text(f"{'a ' * tokens}\n" * cards)
    data = {"train": f"{folder}/rows.txt", "target": None}
    settings = {"task": "causal_lm", "device": "cuda", "precision": "bf16", "model": {"name": folder}, "data": data}
    return check(load(settings, [setting, f"memory.limit={gib}GiB", f"batch.size={cards}"]), cards, 1, shown=False)


if __name__ == "__main__":
    for job in JOBS:
        with tempfile.TemporaryDirectory() as scratch:
            facts = planned(scratch, *job)
        sizes = f"{show_bytes(facts['peak_bytes'])} a card, {show_bytes(facts['host_bytes'])} on the host"
        print(*job, "fits:" if facts["fits"] else "DOES NOT FIT:", sizes, facts["setting"], flush=True)
