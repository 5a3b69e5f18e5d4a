"""One rank of a peer: the Hugging Face Trainer, Lightning, or a bare DDP loop. speed.py starts it under torchrun.

A peer gets its rows already encoded, in the steps that samestep takes, and a fused optimizer.
"""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

from workloads import WORKLOADS  # isort: skip

FOLDER, SPEC = Path(sys.argv[1]), json.loads(sys.argv[2])
WORKLOAD, STAGED = WORKLOADS[SPEC["workload"]], torch.load(FOLDER / "peers.pt", weights_only=False)
RANK, RANKS, CUDA = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), SPEC["device"] == "cuda"
MICRO, OUT = SPEC["micro"], str(FOLDER / "run")
ACCUMULATION = WORKLOAD.batch // RANKS // MICRO
INPUT = "input_values" if WORKLOAD.task == "ctc" else "input_ids"


def create_model() -> Any:
    kinds = {"classification": "SequenceClassification", "causal_lm": "CausalLM", "seq2seq": "Seq2SeqLM", "ctc": "CTC"}
    more = {"num_labels": STAGED["labels"]} if WORKLOAD.task == "classification" else {}
    auto = getattr(transformers, f"AutoModelFor{kinds[WORKLOAD.task]}")
    model = auto.from_pretrained(WORKLOAD.model, dtype=torch.float32, **WORKLOAD.overrides, **more).train()
    model.config.use_cache = False
    if WORKLOAD.task == "ctc":
        model.freeze_feature_encoder()
    if WORKLOAD.head_only:  # no dropout or masking in the frozen part, as samestep has it
        model.freeze_base_model()
        model.base_model.eval().train = lambda mode=True: model.base_model
    return model


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    if SPEC.get("packed"):
        return dict(transformers.DataCollatorWithFlattening(return_tensors="pt")(rows))
    inputs, labels = ([torch.as_tensor(row[name]) for row in rows] for name in (INPUT, "labels"))
    batch = {INPUT: pad_sequence(inputs, batch_first=True)}
    batch["labels"] = pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels)
    if len(set(map(len, inputs))) > 1 and WORKLOAD.task != "ctc":  # this speech model is meant to go without
        batch["attention_mask"] = pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True)
    return batch


def ordered_rows() -> list[dict[str, Any]]:
    """group_by_length is played at its best: all the timed rows sorted together."""
    rows, first = STAGED["rows"], 0 if WORKLOAD.head_only else WORKLOAD.batch
    if SPEC["order"] == "group_by_length":
        return [*rows[:first], *sorted(rows[first:], key=lambda row: -len(row[INPUT]))]
    return list(rows)


class Clock:
    def __init__(self) -> None:
        self.step, self.last = 0, time.perf_counter()

    def tick(self) -> None:
        if CUDA:
            torch.cuda.synchronize()
        self.step, seconds, self.last = self.step + 1, time.perf_counter() - self.last, time.perf_counter()
        peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        with (FOLDER / "peaks.jsonl").open("a") as file:
            file.write(json.dumps({"memory/peak_bytes": peak, "train/seconds_per_step": seconds}) + "\n")
        if RANK == 0:
            print(f"step {self.step}/", flush=True)


def trainer() -> None:
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    clock, rows = Clock(), ordered_rows()

    class Ticks(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            clock.last = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.tick()

    class InFileOrder(transformers.Trainer):  # type: ignore[misc]
        def _get_train_sampler(self, *_: Any) -> Any:
            if SPEC["order"] != "batch_rebalance":
                return torch.utils.data.SequentialSampler(rows)
            lengths = [len(row[INPUT]) for row in rows]
            return BatchRebalanceSampler(lengths, WORKLOAD.batch, RANKS, ACCUMULATION, shuffle=False, rank=RANK)

    arguments = transformers.TrainingArguments(
        OUT,
        per_device_train_batch_size=MICRO,
        gradient_accumulation_steps=ACCUMULATION,
        num_train_epochs=WORKLOAD.epochs,
        train_sampling_strategy="batch_rebalance" if SPEC["order"] == "batch_rebalance" else "sequential",
        ddp_find_unused_parameters=False if SPEC.get("tuned") and WORKLOAD.task != "ctc" else None,
        use_cpu=not CUDA,
        ddp_backend="nccl" if CUDA else "gloo",
        bf16=CUDA,
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    peer = InFileOrder(create_model(), arguments, collate, rows, callbacks=[Ticks()])
    peer.train()
    peer.save_model()


def own_share() -> list[dict[str, torch.Tensor]]:
    """This rank's micro-batches. Each step is sorted by length and dealt back and forth, to even out the ranks."""
    rows, batches = ordered_rows(), []
    for start in range(0, len(rows), WORKLOAD.batch):
        step = sorted(rows[start : start + WORKLOAD.batch], key=lambda row: -len(row[INPUT]))
        for turn in range(ACCUMULATION):
            at = (turn * RANKS + (RANKS - 1 - RANK if turn % 2 else RANK)) * MICRO
            batches.append(collate(step[at : at + MICRO]))
    return batches


def optimizer_of(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5, weight_decay=0, fused=True)


def lightning() -> None:
    import lightning as pl

    clock, model = Clock(), create_model()

    class Module(pl.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return optimizer_of(self.model)

        def configure_gradient_clipping(self, *_: Any, **__: Any) -> None:
            torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)

        def on_train_start(self) -> None:
            clock.last = time.perf_counter()

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % ACCUMULATION == 0:
                clock.tick()

    pl.Trainer(
        accelerator=SPEC["device"],
        devices=RANKS,
        strategy="ddp_find_unused_parameters_true" if WORKLOAD.task == "ctc" else "ddp",
        precision="bf16-mixed" if CUDA else "32-true",
        max_epochs=WORKLOAD.epochs,
        accumulate_grad_batches=ACCUMULATION,
        use_distributed_sampler=False,
        callbacks=[pl.pytorch.callbacks.ModelCheckpoint(OUT, every_n_epochs=WORKLOAD.epochs)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), torch.utils.data.DataLoader(own_share(), batch_size=None))  # type: ignore[arg-type]
    if RANK == 0:
        model.save_pretrained(OUT)


def bare() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if CUDA else torch.device("cpu")
    dist.init_process_group("nccl" if CUDA else "gloo", device_id=device if CUDA else None)
    model = torch.nn.parallel.DistributedDataParallel(create_model().to(device), gradient_as_bucket_view=True)
    optimizer, batches, clock = optimizer_of(model), own_share(), Clock()
    for batch in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=CUDA):
            loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick()
    dist.destroy_process_group()


if __name__ == "__main__":
    {"trainer": trainer, "lightning": lightning, "bare": bare}[SPEC["peer"]]()
