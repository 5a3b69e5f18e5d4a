"""What the planner finds for large models and long rows, in bf16. It needs no GPU and no weights.

Usage: python bench/fits.py
"""

import tempfile
from pathlib import Path

import transformers

from samestep.configs.load import load
from samestep.launch.check import check

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_SHAPES = {
    "8B (Llama 3.1)": (transformers.LlamaConfig, 128_256, 4096, 14_336, 32, 32),
    "32B (Qwen3)": (transformers.Qwen3Config, 151_936, 5120, 25_600, 64, 64),
    "70B (Llama 3.1)": (transformers.LlamaConfig, 128_256, 8192, 28_672, 80, 64),
}
_CARDS = [(1, 11), (1, 24), (4, 24), (1, 80)]  # GPUs, and GiB of each
_LORA = "model={{lora: {{rank: {}}}, frozen_dtype: {}}}"
#: For 8B: the setting, the tokens of a row, the GPUs, and the GiB of each.
_JOBS = [
    (_LORA.format(32, "nf4"), 400_000, 1, 80),
    (_LORA.format(32, "nf4"), 100_000, 1, 24),
    ("optim.name=adamw", 2**20, 8, 80),
    ("optim.name=adamw8bit", 2048, 2, 48),
]


def cell(model: str, setting: str, tokens: int, gpus: int, gib: int) -> str:
    kind, *sizes = _SHAPES[model]
    shape = dict(zip(_KEYS, sizes, strict=True), num_key_value_heads=8, head_dim=128, max_position_embeddings=2**21)
    with tempfile.TemporaryDirectory() as folder:
        kind(**shape, dtype="bfloat16").save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
        Path(folder, "rows.txt").write_text(f"{'word ' * (tokens + 9)}\n" * gpus)
        data = {"train": f"{folder}/rows.txt", "target": None, "max_length": tokens + 1}
        settings = {"task": "causal_lm", "device": "cuda", "precision": "bf16", "model": {"name": folder}, "data": data}
        facts = check(load(settings, [setting, f"memory.limit={gib}GiB", f"batch.size={gpus}"]), gpus, 1, shown=False)
    if not facts["fits"]:
        return "no"
    plan = facts["setting"]
    ways = {
        "sharded": gpus > 1 and plan["shard"] != "none",
        "offloaded": plan["offload"],
        "not recomputed": not plan["recompute"],
        "tiles": plan["tiles"],
        "inputs on the host": plan["offload_activations"],
        f"split over {plan['context_parallel']}": plan["context_parallel"] > 1,
        f"host {facts['memory']['host'] / 2**30:.0f}": plan["offload"] or plan["offload_activations"] or gpus > 1,
    }
    return ", ".join([f"{facts['peak_bytes'] / 2**30:.1f}", *(way for way, is_used in ways.items() if is_used)])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    print("| Model | `frozen_dtype` |", " | ".join(f"{gpus} x {gib} GiB" for gpus, gib in _CARDS), "|")
    print("|---" * (2 + len(_CARDS)) + "|")
    for name in _SHAPES:
        for dtype in "auto", "nf4":
            cells = (cell(name, _LORA.format(16, dtype), 2048, *card) for card in _CARDS)
            print(f"| {name} | `{dtype}` |", " | ".join(cells), "|", flush=True)
    print("\n| Setting | Tokens in a row | Cards | Plan |\n|---|---|---|---|")
    for job in _JOBS:
        print(f"| `{job[0]}` | {job[1]:,} | {job[2]} x {job[3]} GiB | {cell('8B (Llama 3.1)', *job)} |", flush=True)
