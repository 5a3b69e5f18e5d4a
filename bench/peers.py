"""One rank of a peer: the Hugging Face Trainer, or a bare DDP loop. speed.py starts it.

A peer gets its rows already encoded and a fused optimizer.
"""

import json
import math
import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

from workloads import AUTO_CLASSES, WORKLOADS, Workload  # isort: skip


@dataclass
class Peer:
    workload: Workload
    folder: Path  # where `workloads.stage` has put the rows
    spec: dict[str, Any]
    rank: int = 0
    ranks: int = 1
    seconds: list[float] = field(default_factory=list)  # of each step so far
    began: float = 0.0  # when the present step did

    @property
    def cuda(self) -> bool:
        return bool(self.spec["device"] == "cuda")

    @property
    def accumulation(self) -> int:
        return int(self.workload.batch // self.ranks // self.spec["micro"])

    @property
    def input(self) -> str:
        return "input_values" if self.workload.task == "ctc" else "input_ids"

    @cached_property
    def staged(self) -> Any:
        return torch.load(self.folder / "peers.pt", weights_only=False)

    def length(self, row: dict[str, Any]) -> int:
        return int(row.get("length") or len(row[self.input]))

    def create_model(self) -> Any:
        workload = self.workload
        more = workload.overrides | ({"num_labels": self.staged["labels"]} if workload.task == "classification" else {})
        os.environ.setdefault("USE_HUB_KERNELS", "NO")  # they would need the network
        model = AUTO_CLASSES[workload.task].from_pretrained(workload.model, dtype=torch.float32, **more).train()
        model.config.use_cache = False
        if workload.task == "ctc":
            model.freeze_feature_encoder()
        if workload.head_only:  # no dropout or masking in the frozen part, as samestep has it
            model.freeze_base_model()
            model.base_model.eval().train = lambda mode=True: model.base_model
        if workload.lora:
            import peft

            adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=workload.lora, target_modules="all-linear")
            return peft.get_peft_model(model, adapters)
        return model

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        inputs, labels = ([torch.as_tensor(row[name]) for row in rows] for name in (self.input, "labels"))
        batch = {self.input: pad_sequence(inputs, batch_first=True)}
        batch["labels"] = pad_sequence(labels, True, -100) if labels[0].ndim else torch.stack(labels)
        if len(set(map(len, inputs))) > 1 and self.workload.task != "ctc":  # this speech model is meant to go without
            batch["attention_mask"] = pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True)
        return batch

    def ordered_rows(self) -> list[dict[str, Any]]:
        """group_by_length is played at its best: all the timed rows sorted together."""
        rows, first = self.staged["rows"], 0 if self.workload.head_only else self.workload.batch
        if self.spec["order"] == "group_by_length":
            return [*rows[:first], *sorted(rows[first:], key=self.length, reverse=True)]
        return list(rows)

    def own_share(self) -> list[dict[str, torch.Tensor]]:
        """This rank's micro-batches."""
        rows, micro = self.ordered_rows(), self.spec["micro"]
        return [self.collate(rows[at : at + micro]) for at in range(self.rank * micro, len(rows), self.ranks * micro)]

    def start_clock(self) -> None:
        self.began = time.perf_counter()

    def tick(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.began)
        self.start_clock()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if self.cuda else resident
        with (self.folder / "peaks.jsonl").open("a") as file:
            file.write(json.dumps({"memory/peak_bytes": peak, "train/seconds_per_step": self.seconds[-1]}) + "\n")
        if self.rank == 0:
            print(f"step {len(self.seconds)}/", flush=True)


class Ticks(transformers.TrainerCallback):  # type: ignore[misc]
    """It stops the run once its steps have taken `most_seconds`."""

    def __init__(self, peer: Peer, most_seconds: float = math.inf) -> None:
        self.peer, self.most_seconds = peer, most_seconds

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.peer.start_clock()

    def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
        self.peer.tick()
        control.should_training_stop |= sum(self.peer.seconds[1:]) > self.most_seconds


def in_given_order(kind: Any, peer: Peer) -> Any:
    """A subclass of that Trainer which does not shuffle."""

    def sampler(trainer: Any, *_: Any) -> Any:
        if peer.spec["order"] != "batch_rebalance":
            return torch.utils.data.SequentialSampler(trainer.train_dataset)
        lengths, rebalance = map(peer.length, peer.ordered_rows()), transformers.trainer_pt_utils.BatchRebalanceSampler
        return rebalance([*lengths], peer.workload.batch, peer.ranks, peer.accumulation, shuffle=False, rank=peer.rank)

    return type(kind.__name__, (kind,), {"_get_train_sampler": sampler})


def trainer_arguments(peer: Peer) -> dict[str, Any]:
    return {
        "output_dir": str(peer.folder / "run"),
        "per_device_train_batch_size": peer.spec["micro"],
        "gradient_accumulation_steps": peer.accumulation,
        "num_train_epochs": peer.workload.epochs,
        "train_sampling_strategy": "batch_rebalance" if peer.spec["order"] == "batch_rebalance" else "sequential",
        "ddp_find_unused_parameters": False if peer.spec.get("tuned") and peer.workload.task != "ctc" else None,
        "gradient_checkpointing": False,
        "use_cpu": not peer.cuda,
        "ddp_backend": None if peer.ranks == 1 else "nccl" if peer.cuda else "gloo",
        "bf16": peer.cuda,
        "report_to": [],
        "disable_tqdm": True,
    }


def create_trainer(peer: Peer, most_seconds: float = math.inf, **arguments: Any) -> Any:
    settings = transformers.TrainingArguments(**trainer_arguments(peer), remove_unused_columns=False, **arguments)
    kind, ticks = in_given_order(transformers.Trainer, peer), Ticks(peer, most_seconds)
    return kind(peer.create_model(), settings, peer.collate, peer.ordered_rows(), callbacks=[ticks])


def train_and_save(made: Any) -> None:
    made.train()
    made.save_model()


def trainer(peer: Peer) -> None:
    train_and_save(create_trainer(peer))


def optimizer_of(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-5, weight_decay=0, fused=True)


def bare(peer: Peer) -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if peer.cuda else torch.device("cpu")
    dist.init_process_group("nccl" if peer.cuda else "gloo", device_id=device if peer.cuda else None)
    model = torch.nn.parallel.DistributedDataParallel(peer.create_model().to(device), gradient_as_bucket_view=True)
    optimizer, batches = optimizer_of(model), peer.own_share()
    peer.start_clock()
    for batch in batches:
        with torch.autocast(device.type, torch.bfloat16, enabled=peer.cuda):
            loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        peer.tick()
    dist.destroy_process_group()


def main(*kinds: Callable[[Peer], None]) -> None:
    transformers.set_seed(0)  # TRL's cache of the reference's log-probabilities goes by all weights, LoRA's too
    folder, spec = Path(sys.argv[1]), json.loads(sys.argv[2])
    peer = Peer(WORKLOADS[spec["workload"]], folder, spec, int(os.getenv("RANK", 0)), int(os.getenv("WORLD_SIZE", 1)))
    {kind.__name__: kind for kind in kinds}[spec["peer"]](peer)


if __name__ == "__main__":
    main(trainer, bare)
