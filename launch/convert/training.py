"""The Trainer's own arguments, where their value or their default differs from samestep's."""

import math
import re

from samestep.configs import Refusal
from samestep.launch.convert.draft import Draft, switch, whole

_SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}


def translate(draft: Draft, gpus: int | None) -> None:
    draft.settings["seed"] = 42
    if draft.take("no_cuda use_cpu", False, switch):
        draft.settings["device"], gpus = "cpu", gpus or 1
    _precision(draft)
    _batch(draft, gpus)
    _optimizer(draft)
    _length(draft)
    _records(draft)
    if sharding := str(draft.take("fsdp", "")):
        shard = "optimizer" if "shard_grad_op" in sharding or "zero2" in sharding else "full"
        draft.settings |= {"memory.shard": "none" if "no_shard" in sharding else shard}
        draft.settings |= {"memory.offload": True} if "offload" in sharding else {}


def _precision(draft: Draft) -> None:
    asked = [name for name in ("fp16", "bf16", "tf32") if draft.take(name, False, switch)]
    draft.settings["precision"] = asked[0] if asked else "fp32"
    if not asked and "device" not in draft.settings:
        draft.notes.append("The Trainer's default is fp32. On a GPU, `precision: auto` is faster.")


def _batch(draft: Draft, gpus: int | None) -> None:
    devices = gpus or 1
    each = draft.take("per_gpu_train_batch_size per_device_train_batch_size", 8, whole)
    each_in_eval = draft.take("per_gpu_eval_batch_size per_device_eval_batch_size", 8, whole)
    passes, stated = draft.take("gradient_accumulation_steps", 1, whole), draft.take("train_batch_size", None, whole)
    draft.settings["batch.size"] = size = stated or each * passes * devices
    draft.settings["batch.eval_size"] = each_in_eval * devices
    if not stated:
        draft.notes.append(f"batch.size is {each} per device x {passes} accumulated x {devices} devices = {size}.")
    if gpus is None:
        draft.notes.append("The command does not say how many GPUs it had. If more than 1, add --gpus N to it.")
    elif gpus > 1:
        draft.notes.append(f"It ran on {gpus} devices: `samestep train --gpus N` takes this step on any number.")


def _optimizer(draft: Draft) -> None:
    name = "adafactor" if draft.take("adafactor", False, switch) else str(draft.take("optim", "adamw"))
    if name in ("adafactor", "sgd"):
        draft.settings["optim.name"] = name
    elif "adamw" in name and "8bit" in name:
        draft.settings["optim.name"] = "adamw8bit"
    elif not name.startswith("adamw") or "bit" in name:
        draft.no_equal.append(f"--optim {name}: samestep has adamw, which is used, adamw8bit, sgd and adafactor")
    betas = [draft.take("adam_beta1", 0.9, float), draft.take("adam_beta2", 0.999, float)]
    if name in ("adafactor", "sgd"):  # the Trainer ignores Adam's arguments then
        draft.take("adam_epsilon")
    elif betas != [0.9, 0.999]:
        draft.settings["optim.betas"] = betas
    if "max_grad_norm" in draft.flags:
        draft.settings["optim.clip"] = max(draft.take("max_grad_norm", kind=float), 0) or None
    schedule = str(draft.take("lr_scheduler_type", "linear"))
    if schedule not in _SCHEDULES:
        draft.no_equal.append(f"--lr_scheduler_type {schedule}: samestep has linear (used here), cosine and constant")
    elif schedule != "linear":
        draft.settings["optim.schedule"] = _SCHEDULES[schedule]
    if schedule == "constant" and draft.take("warmup_ratio warmup_steps", 0, float):
        draft.notes.append("The Trainer ignores warm-up with its constant schedule, so none is set.")


def _length(draft: Draft) -> None:
    epochs, steps = draft.take("num_train_epochs", 3, float), draft.take("max_steps", -1, whole)
    if steps > 0:
        draft.settings["run.steps"] = steps
    elif not 0 < epochs < 1e9:
        raise Refusal(f"--num_train_epochs is {epochs:g}, but must be above 0.")
    else:
        draft.settings["run.epochs"] = math.ceil(epochs)
        if epochs % 1:
            draft.no_equal.append(f"--num_train_epochs {epochs:g}: rounded up. run.steps ends within an epoch")


def _records(draft: Draft) -> None:
    for name, key in ("logging", "log.every"), ("eval", "eval.every"), ("save", "checkpoint.every"):
        strategy = str(draft.take(f"{name}_strategy" + " evaluation_strategy" * (name == "eval"), "steps"))
        steps = draft.take(f"{name}_steps", None, float)
        if strategy == "steps" and steps and steps >= 1:
            draft.settings[key] = int(steps)
        elif strategy == "steps" and steps:
            draft.no_equal.append(f"--{name}_steps {steps:g}: {key} is a number of steps, not a share")
        elif strategy != "steps" and (name, strategy) != ("eval", "epoch"):
            draft.no_equal.append(f"--{name}_strategy {strategy}: {key} keeps its default")
    best = str(draft.take("metric_for_best_model", "loss")).removeprefix("eval_")
    if draft.take("load_best_model_at_end", False, switch):
        draft.settings["eval.best"] = best
    elif best != "loss":
        draft.notes.append(f"The last model is exported. `eval.best: {best}` would export the best.")
    reports = set(re.findall(r"\w+", str(draft.take("report_to", "all"))))
    if not reports & {"wandb", "all"}:
        draft.settings["wandb.mode"] = "disabled"
    if trackers := sorted(reports & {"tensorboard", "mlflow"}):
        draft.settings["log.trackers"] = trackers
    for name in sorted(reports - {"wandb", "all", "none", *trackers}):
        draft.no_equal.append(f"--report_to {name}: samestep has wandb, tensorboard and mlflow")
