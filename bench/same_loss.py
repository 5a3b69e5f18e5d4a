"""The first steps of `embedding` and `preference`, beside those of sentence-transformers and TRL on the same rows.

Usage: python bench/same_loss.py DATA

Each takes two steps of SGD on one batch, in fp32 and without dropout. DPO's first loss is log 2 in any trainer, so the
gradient norm and the second loss say more.
"""

import csv
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import samestep

from tasks import write_pairs  # isort: skip

Figures = list[tuple[float, float]]  # each step's loss and gradient norm

_ENCODER, _CHAT = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def ours(work: Path, rows: list[Any], lr: float, **settings: Any) -> Figures:
    (file := work / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings |= {
        "optim": {"name": "sgd", "lr": lr, "clip": None, "schedule": "constant"},
        "run": {"dir": str(work / settings["task"]), "steps": 2},
        "batch": {"size": len(rows), "micro": 3},
        "wandb": {"mode": "disabled"},
    }
    return [(report.loss, report.grad_norm) for report in samestep.steps(settings, f"data.train={file}", "device=cpu")]


def embedding(data: Path, work: Path) -> dict[str, Figures]:
    with (data / "scitldr/train.csv").open(encoding="utf-8") as file:
        rows, columns = list(itertools.islice(csv.DictReader(file), 16)), ["summary", "text"]
    model, theirs = SentenceTransformer(_ENCODER, device="cpu").eval(), []
    for _ in range(2):
        model.zero_grad()
        loss = MultipleNegativesRankingLoss(model)(
            [model.preprocess([r[name] for r in rows]) for name in columns], None
        )
        loss.backward()
        theirs.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()))
        torch.optim.SGD(model.parameters(), 1e-3).step()
    settings = {"task": "embedding", "model": {"name": _ENCODER, "config": _NO_DROPOUT}, "data": {"input": columns}}
    return {"samestep": ours(work, rows, 1e-3, **settings), "sentence-transformers": theirs}


def preference(data: Path, work: Path) -> dict[str, Figures]:
    """As plain text. TRL puts nothing between a prompt and its answer, so it is given the newline."""
    write_pairs(data / "dolly", work)
    rows = [json.loads(line) for line in (work / "train.jsonl").read_text().splitlines()[:8]]
    arguments = trl.DPOConfig(
        str(work / "trl"),
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=len(rows),
        **{
            "optim": "sgd",
            "learning_rate": 1e-3,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 1e9,
            "max_steps": 2,
        },
        **{"logging_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": True, "bf16": False},
    )
    dataset = datasets.Dataset.from_list([row | {"prompt": row["prompt"] + "\n"} for row in rows])
    (trainer := trl.DPOTrainer(_CHAT, args=arguments, train_dataset=dataset)).train()
    theirs = [(record["loss"], record["grad_norm"]) for record in trainer.state.log_history[:2]]
    settings = {"task": "preference", "model": {"name": _CHAT}, "data": {"input": "prompt"}}
    return {"samestep": ours(work, rows, 1e-3, **settings), "TRL": theirs}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {compare.__name__: compare(Path(sys.argv[1]), Path(scratch)) for compare in (embedding, preference)}
    print("| Task | By | Loss 1 | Gradient norm 1 | Loss 2 |\n|---|---|---|---|---|")
    for task, contenders in results.items():
        for name, ((first, norm), (second, _)) in contenders.items():
            print(f"| {task} | {name} | {first:.6f} | {norm:.5f} | {second:.6f} |")
