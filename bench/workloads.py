"""The benchmark's workloads, shared by samestep and its peers."""

import json
import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers

AUTO_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "causal_lm": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "ctc": transformers.AutoModelForCTC,
    "preference": transformers.AutoModelForCausalLM,
}


@dataclass(frozen=True)
class Workload:
    task: str
    model: str
    file: str  # within the data folder
    inputs: tuple[str, ...]
    target: str | None
    batch: int
    prefix: str = ""
    head_only: bool = False
    max_length: int = 512
    equal: bool = False  # only rows that fill max_length
    lora: int | None = None  # the rank

    @property
    def steps(self) -> int:
        """That are timed on a CPU, in each epoch."""
        return 3 if self.task == "ctc" else 5

    @property
    def epochs(self) -> int:
        return 5 if self.head_only else 1

    @property
    def overrides(self) -> dict[str, Any]:
        """Layerdrop would make the work differ from run to run."""
        return {"layerdrop": 0.0} if self.task == "ctc" else {}

    def settings(self, data: Path) -> dict[str, Any]:
        """As a samestep config."""
        trained = ["lm_head"] if self.head_only else ["lm_head", ".encoder.", "feature_projection", "masked_spec"]
        columns = {"input": list(self.inputs), "prefix": self.prefix} | ({"target": self.target} if self.target else {})
        model = {"name": self.model, "config": self.overrides, "lora": {"rank": self.lora}}
        return {
            "task": self.task,
            "options": {"cache_encoder": True} if self.head_only else {},
            "model": model | {"train_only": trained if self.task == "ctc" else []},
            "data": {"train": str(data / self.file), "max_length": self.max_length} | columns,
            "batch": {"size": self.batch},
            "wandb": {"mode": "disabled"},
        }


_SPEECH = Workload("ctc", "facebook/wav2vec2-base-960h", "librispeech/train.csv", ("audio",), "text", 8)
_POSTS = Workload(
    "classification", "sentence-transformers/all-MiniLM-L6-v2", "stackexchange-en/train.csv", ("text",), "label", 32
)
_DOLLY = Workload("causal_lm", "distilbert/distilgpt2", "dolly/train.jsonl", ("instruction", "context"), "response", 16)
_LORA = replace(_DOLLY, model="HuggingFaceTB/SmolLM2-135M-Instruct", lora=16)
_SYSTEM = "Answer briefly and stay on topic.\n" * 32  # 256 tokens
WORKLOADS = {
    "classification": _POSTS,
    "instructions": _DOLLY,
    "summaries": Workload(
        "seq2seq", "google-t5/t5-small", "scitldr/train.csv", ("text",), "summary", 16, "summarize: "
    ),
    "speech": _SPEECH,
    "lora": _LORA,
    "lora-prompt": replace(_LORA, prefix=_SYSTEM, max_length=256 + 512),
    "dpo": replace(_LORA, task="preference", inputs=("prompt",), target=None, batch=8),
    "embeddings": replace(
        _POSTS, task="embedding", file="scitldr/train.csv", inputs=("summary", "text"), target=None, max_length=256
    ),
    "speech-head": replace(_SPEECH, head_only=True),
    "equal-length": replace(_POSTS, max_length=128, equal=True),
    "equal-micro": replace(_DOLLY, batch=6, equal=True),
}
MAIN = list(WORKLOADS)[:8]
#: The fastest peer on a CPU, with its order of rows and its rows in a pass. The manual says what else was tried.
BEST_PEERS: dict[str, dict[str, Any]] = {
    name: {"peer": peer, "order": order, "micro": micro}
    for name, peer, order, micro in [
        ("classification", "trainer", "group_by_length", 2),
        ("instructions", "trainer", "group_by_length", 2),
        ("summaries", "trainer", "group_by_length", 4),
        ("speech", "trainer", "group_by_length", 1),
        ("lora", "trainer", "group_by_length", 2),
        ("lora-prompt", "sft", "group_by_length", 1),
        ("dpo", "dpo", "group_by_length", 1),
        ("embeddings", "sentence_transformers", "sequential", 32),
        ("speech-head", "trainer", "batch_rebalance", 1),
        ("equal-length", "bare", "sequential", 16),
        ("equal-micro", "trainer", "sequential", 3),
    ]
}


def stage(
    workload: Workload, data: Path, steps: int, folder: Path, seed: int = 0, warm_up: bool = True
) -> dict[str, Any]:
    """Write the rows that all contenders train on, as a table for samestep and encoded for its peers.

    To `warm_up`, a first step has the shortest rows, and is not timed. Returns the timed steps' amount of work.
    """
    import torch

    from samestep.configs.load import load
    from samestep.trainer.memory.trace import skeleton
    from samestep.trainer.tasks import create_task
    from samestep.trainer.tasks.model import create_model

    file = _write_pairs(data / workload.file, folder) if workload.task == "preference" else data / workload.file
    task: Any = create_task(load(workload.settings(data), [f"data.train={file}"]))
    examples, rows = task.dataset("train"), list(task.rows("train"))
    sizes = examples.index[:, :3]
    lengths, is_full = sizes[:, 0] + sizes[:, 2], sizes[:, [0, 2]].max(axis=1) >= workload.max_length - 1
    is_used = is_full if workload.equal else ~is_full | (workload.task != "preference")  # TRL truncates in another way
    pool = np.flatnonzero(is_used).tolist()
    timed = random.Random(seed).sample(pool, min(steps, len(pool) // workload.batch) * workload.batch)
    first = [] if workload.head_only or not warm_up else sorted(pool, key=lambda row: lengths[row])[: workload.batch]
    with (folder / "train.jsonl").open("w") as staged:
        for row in (rows[at] for at in first + timed):
            audio = {"audio": str(row.path(row.text("audio")))} if workload.task == "ctc" else {}
            staged.write(json.dumps(dict(row.cells) | audio) + "\n")
    encoded = [_for_peers(workload, task, examples[at], dict(rows[at].cells)) for at in first + timed]
    torch.save({"rows": encoded, "labels": task.model_config.num_labels}, folder / "peers.pt")

    speech = workload.task == "ctc"
    amount = sum(len(examples[at]["audio"]) / 16_000 if speech else sizes[at, [0, 2]].sum() for at in timed)
    matrices = skeleton(lambda: create_model(task))
    return {
        "steps": len(timed) // workload.batch * workload.epochs,
        "tokens": int(sizes[timed][:, [0, 2]].sum()) * workload.epochs,
        "amount": float(amount) * workload.epochs,
        "flops": _flops(matrices, [_counts(workload, examples[at], sizes[at]) for at in timed]) * workload.epochs,
    }


def _write_pairs(dolly: Path, folder: Path) -> Path:
    """The rejected answer is that of the next row of the same category."""
    rows = [json.loads(line) for line in dolly.read_text("utf-8").split("\n") if line]
    with (path := folder / "pairs.jsonl").open("w") as file:
        for at, row in enumerate(rows):
            other = next(each for each in rows[at + 1 :] + rows if each["category"] == row["category"])
            prompt = f"{row['instruction']}\n{row['context']}".strip()
            print(json.dumps({"prompt": prompt, "chosen": row["response"], "rejected": other["response"]}), file=file)
    return path


def _for_peers(workload: Workload, task: Any, example: dict[str, Any], cells: dict[str, Any]) -> dict[str, Any]:
    """The same tokens, under the names that transformers' collators take. Peers that take only text get that."""
    if workload.task == "preference":
        return cells | {
            "prompt": cells["prompt"] + "\n",
            "length": max(len(example["chosen_ids"]), len(example["rejected_ids"])),
        }
    if workload.task == "embedding":
        return {name: cells[name] for name in workload.inputs} | {"length": sum(map(len, example["ids"]))}
    if workload.task == "classification":
        return {"input_ids": example["input_ids"].tolist(), "labels": example["label"]}
    labels = example["labels"].tolist()
    if workload.task == "ctc":
        return {"input_values": task.features(example["audio"])["input_values"][0], "labels": labels}
    if workload.task == "seq2seq":
        return {"input_ids": example["ids"].tolist(), "labels": labels}
    return {"input_ids": [*example["ids"].tolist(), labels[-1]], "labels": [-100, *labels]}


def _counts(workload: Workload, example: dict[str, Any], size: Any) -> tuple[int, int, int]:
    """An example's positions in the encoder or the only stack, at the head, and in a separate decoder."""
    length, terms, second = map(int, size)
    if workload.task == "preference":
        return length + second, sum(int((example[f"{side}_labels"] >= 0).sum()) for side in ("chosen", "rejected")), 0
    return (length + second, 0, 0) if workload.task == "embedding" else (length, terms, second)


def _flops(model: Any, counts: list[tuple[int, int, int]]) -> float:
    """Of the weight matrices, on real tokens and real targets. Attention's own products are left out."""
    inputs, terms, targets = map(sum, zip(*counts, strict=True))
    strides = list(getattr(model.config, "conv_stride", []))
    total, lora = 0.0, hasattr(model, "peft_wrapper")
    for name, module in model.named_modules():
        if type(module).__name__.endswith("Experts"):  # each token meets only some of them
            total += 6 * inputs * model.config.num_experts_per_tok * sum(p[0].numel() for p in module.parameters())
        weight: Any = dict(module.named_parameters(recurse=False)).get("weight")
        if getattr(weight, "ndim", 0) < 2 or "Embedding" in type(module).__name__:
            continue
        positions: float = inputs
        if name in ("lm_head", "classifier") or "pooler" in name:
            positions = inputs if strides else terms
        elif name.startswith("decoder.") and not name.endswith(("EncDecAttention.k", "EncDecAttention.v")):
            positions = targets
        elif "conv_layers" in name:
            positions = inputs * float(np.prod(strides[int(name.split(".")[-2]) + 1 :]))
        # Forward, the gradient of the input, and that of the weight. Under LoRA the second crosses frozen layers.
        products = 3 if weight.requires_grad else 2 if lora else 1
        total += 2 * products * weight.numel() * positions
    return total
