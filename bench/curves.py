"""The README's picture: the loss on 1, 2 and 4 CPU ranks, by samestep and by the Trainer.

Usage: python bench/curves.py [--to docs/curves.svg]

Both train the classification recipe on its own sample, with its global batch, its optimizer and the model's dropout.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from same_step import records

from samestep.configs.load import load

_RANKS = {1: "-", 2: "--", 4: ":"}  # with the style of their line
_STEPS, _MICRO = 20, 8


def train_with_the_trainer(folder: str) -> None:
    """As its manual shows: a batch for each device, and as much accumulation as makes up the global batch."""
    import transformers

    config = load("classification")
    with open(str(config.data.train), newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels, name = sorted({row["label"] for row in rows}), str(config.model.name)
    transformers.set_seed(config.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels))
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=_MICRO,
        gradient_accumulation_steps=(config.batch.size or 0) // _MICRO // int(os.environ["WORLD_SIZE"]),
        **{
            "learning_rate": config.optim.lr,
            "warmup_steps": config.optim.warmup,
            "max_steps": _STEPS,
            "seed": config.seed,
        },
        **{"use_cpu": True, "ddp_backend": "gloo", "save_strategy": "no", "report_to": [], "logging_steps": 1},
    )
    examples = [dict(tokenizer(row["text"]), label=labels.index(row["label"])) for row in rows]
    (trainer := transformers.Trainer(model, settings, train_dataset=examples, processing_class=tokenizer)).train()
    trainer.save_state()


def of_the_trainer(ranks: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        subprocess.run([*torchrun, __file__, "--worker", folder], check=True, stdout=sys.stderr)
        history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return [record["loss"] for record in history if "loss" in record]


def of_samestep(ranks: int) -> list[float]:
    words = ["data.eval=null", f"run.steps={_STEPS}", "--cpu"]
    return [record["train/loss"] for record in records("classification", ranks, words, {})]


def draw(curves: dict[str, dict[int, list[float]]], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure((7.5, 2.4), layout="constrained")
    for axes, (name, by_ranks) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        for ranks, losses in by_ranks.items():
            label = f"{ranks} rank{'s' * (ranks > 1)}"
            axes.plot(range(1, _STEPS + 1), losses, _RANKS[ranks], linewidth=1.5 + 2 / ranks, label=label)
        axes.set(title=name, xlabel="step", ylabel="logged loss", xticks=[1, 5, 10, 15, 20])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--to", type=Path, default=Path("docs/curves.svg"))
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    if (args := parser.parse_args()).worker:
        return train_with_the_trainer(args.worker)
    contenders = {"samestep": of_samestep, "Hugging Face Trainer": of_the_trainer}
    curves = {name: {ranks: losses(ranks) for ranks in _RANKS} for name, losses in contenders.items()}
    print(json.dumps(curves))
    draw(curves, args.to)
    return None


if __name__ == "__main__":
    main()
