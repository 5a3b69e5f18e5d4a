"""What the planner finds for LoRA of rank 16 on rows of 2,048 tokens, in bf16. It needs no GPU and no weights.

Usage: python bench/fits.py
"""

import tempfile
from pathlib import Path

import transformers

from samestep.configs.load import load
from samestep.launch.check import check

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SHAPES = {
    "8B (Qwen3)": (transformers.Qwen3Config, 151_936, 4096, 12_288, 36, 32),
    "32B (Qwen3)": (transformers.Qwen3Config, 151_936, 5120, 25_600, 64, 64),
    "70B (Llama 3)": (transformers.LlamaConfig, 128_256, 8192, 28_672, 80, 64),
}
_CARDS = [(1, 11), (1, 24), (1, 80), (8, 80)]  # GPUs, and GiB of each


def cell(folder: Path, dtype: str, gpus: int, gib: int) -> str:
    data = {"train": str(folder / "rows.txt"), "target": None, "max_length": 2048}
    model = {"name": str(folder), "lora": {"rank": 16}, "frozen_dtype": dtype}
    settings = {"task": "causal_lm", "device": "cuda", "precision": "bf16", "model": model, "data": data}
    facts = check(load(settings, [f"memory.limit={gib}GiB", "batch={size: 16, micro: 1}"]), gpus, 1, shown=False)
    if not facts["fits"]:
        return "no"
    plan = facts["setting"]
    ways = {
        "sharded": gpus > 1 and plan["shard"] != "none",
        "offloaded": plan["offload"],
        "recomputed": plan["recompute"],
    }
    host = [f"host {facts['memory']['host'] / 2**30:.0f}"] if plan["offload"] or gpus > 1 else []
    return ", ".join([f"{facts['peak_bytes'] / 2**30:.1f}", *(way for way, is_used in ways.items() if is_used), *host])


if __name__ == "__main__":
    print("| Model | `frozen_dtype` |", " | ".join(f"{gpus} x {gib} GiB" for gpus, gib in _CARDS), "|")
    print("|---" * (2 + len(_CARDS)) + "|")
    for name, (kind, *sizes) in _SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = dict(zip(_KEYS, sizes, strict=True))
            kind(**shape, num_key_value_heads=8, head_dim=128, dtype="bfloat16").save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
            Path(folder, "rows.txt").write_text(f"{'word ' * 2100}\n" * 16)
            for dtype in "auto", "nf4":
                cells = (cell(Path(folder), dtype, *card) for card in _CARDS)
                print(f"| {name} | `{dtype}` |", " | ".join(cells), "|", flush=True)
