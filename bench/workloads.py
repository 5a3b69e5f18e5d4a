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
}


@dataclass(frozen=True)
class Workload:
    task: str
    model: str
    file: str  # within the data folder
    inputs: tuple[str, ...]
    target: str
    batch: int
    prefix: str = ""
    head_only: bool = False
    max_length: int = 512
    equal: bool = False  # only rows that fill max_length
    lora: int | None = None  # the rank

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
        columns = {"input": list(self.inputs), "target": self.target, "prefix": self.prefix}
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
WORKLOADS = {
    "classification": _POSTS,
    "instructions": _DOLLY,
    "summaries": Workload(
        "seq2seq", "google-t5/t5-small", "scitldr/train.csv", ("text",), "summary", 16, "summarize: "
    ),
    "speech": _SPEECH,
    "speech-head": replace(_SPEECH, head_only=True),
    "equal-length": replace(_POSTS, max_length=128, equal=True),
    "equal-micro": replace(_DOLLY, batch=6, equal=True),
}


def stage(workload: Workload, data: Path, steps: int, folder: Path) -> dict[str, Any]:
    """Write the rows that all contenders train on, as a table for samestep and encoded for its peers.

    The first step holds the shortest rows and is not timed. Returns the timed steps' amount of work.
    """
    import torch

    from samestep.configs.load import load
    from samestep.trainer.memory.trace import skeleton
    from samestep.trainer.tasks import create_task
    from samestep.trainer.tasks.model import create_model

    task: Any = create_task(load(workload.settings(data)))
    examples, rows = task.dataset("train"), list(task.rows("train"))
    sizes = examples.index[:, :3]
    lengths = sizes[:, 0]
    pool = np.flatnonzero(lengths >= (workload.max_length - 1) * workload.equal).tolist()
    timed = random.Random(0).sample(pool, min(steps, len(pool) // workload.batch) * workload.batch)
    first = [] if workload.head_only else sorted(pool, key=lambda row: lengths[row])[: workload.batch]
    with (folder / "train.jsonl").open("w") as file:
        for row in (rows[at] for at in first + timed):
            audio = {"audio": str(row.path(row.text("audio")))} if workload.task == "ctc" else {}
            file.write(json.dumps(dict(row.cells) | audio) + "\n")
    encoded = [_for_peers(workload, task, examples[at]) for at in first + timed]
    torch.save({"rows": encoded, "labels": task.model_config.num_labels}, folder / "peers.pt")

    speech = workload.task == "ctc"
    amount = sum(len(examples[at]["audio"]) / 16_000 if speech else sizes[at, [0, 2]].sum() for at in timed)
    return {
        "tokens": int(sizes[timed][:, [0, 2]].sum()) * workload.epochs,
        "amount": float(amount) * workload.epochs,
        "flops": _flops(skeleton(lambda: create_model(task)), sizes[timed], bool(workload.lora)) * workload.epochs,
    }


def _for_peers(workload: Workload, task: Any, example: dict[str, Any]) -> dict[str, Any]:
    """The same tokens, under the names that transformers' collators take."""
    if workload.task == "classification":
        return {"input_ids": example["input_ids"].tolist(), "labels": example["label"]}
    labels = example["labels"].tolist()
    if workload.task == "ctc":
        return {"input_values": task._features(example["audio"])["input_values"][0], "labels": labels}
    if workload.task == "seq2seq":
        return {"input_ids": example["ids"].tolist(), "labels": labels}
    return {"input_ids": [*example["ids"].tolist(), labels[-1]], "labels": [-100, *labels]}


def _flops(model: Any, sizes: Any, lora: bool) -> float:
    """Of the weight matrices, on real tokens and real targets. Attention's own products are left out."""
    inputs, terms, targets = (int(total) for total in sizes.sum(axis=0))
    strides = list(getattr(model.config, "conv_stride", []))
    total = 0.0
    for name, module in model.named_modules():
        weight: Any = getattr(module, "weight", None)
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
