"""A DeepSpeed JSON file. What it states wins over the flags, and what it leaves at "auto" comes from them."""

from typing import Any

from samestep.configs import Refusal
from samestep.configs.typed import dotted
from samestep.launch.convert.command_line import read_json
from samestep.launch.convert.draft import Draft

_AS_FLAGS = {
    "train_batch_size": "train_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "bfloat16.enabled": "bf16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.weight_decay": "weight_decay",
    "optimizer.params.eps": "adam_epsilon",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "steps_per_print": "logging_steps",
}
_SCHEDULES = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SHARDS = {"0": "none", "1": "optimizer", "2": "optimizer", "3": "full"}
_NEEDLESS = {
    "fp16.": "the loss scale is always dynamic",
    "zero_optimization.": "sharding has no sizes or buffers to tune",
}


def fold_in(draft: Draft) -> None:
    if (given := draft.take("deepspeed")) is None:
        return
    stated = dict(dotted(given if isinstance(given, dict) else read_json(str(given))))
    values = {key: value for key, value in stated.items() if value != "auto"}
    for key, flag in _AS_FLAGS.items():
        if key in values:
            if flag in draft.flags and _differ(draft.flags[flag], values[key]):
                draft.notes.append(f"DeepSpeed's {key} of {values[key]} wins over --{flag} {draft.flags[flag]}.")
            draft.flags[flag] = values.pop(key)
    if isinstance(values.get("optimizer.params.betas"), list):
        draft.flags |= dict(zip(["adam_beta1", "adam_beta2"], values.pop("optimizer.params.betas")[:2], strict=False))
    if kind := str(values.pop("optimizer.type", "")).lower():
        draft.flags["optim"] = "adamw" if kind in ("adam", "fusedadam") else kind
    _schedule(draft, values)
    _zero(draft, values)
    for prefix, reason in _NEEDLESS.items():
        if keys := [key for key in values if key.startswith(prefix)]:
            names = ", ".join(key.removeprefix(prefix) for key in keys)
            draft.needless.append(f"DeepSpeed's {prefix}{names}: {reason}")
    draft.no_equal += [f"DeepSpeed's {key}: {values[key]}" for key in values if not key.startswith(tuple(_NEEDLESS))]


def _schedule(draft: Draft, values: dict[str, Any]) -> None:
    if (kind := values.pop("scheduler.type", None)) is None:
        return
    draft.flags["lr_scheduler_type"] = _SCHEDULES.get(str(kind), kind)
    if values.pop("scheduler.params.warmup_type", "log") == "log":
        draft.notes.append("DeepSpeed warms up along a logarithm, and samestep along a straight line.")
    if values.get("scheduler.params.warmup_min_lr") == 0:
        del values["scheduler.params.warmup_min_lr"]


def _zero(draft: Draft, values: dict[str, Any]) -> None:
    if (stage := str(values.pop("zero_optimization.stage", 0))) not in _SHARDS:
        raise Refusal(f"DeepSpeed's zero_optimization.stage is {stage}, but ZeRO has the stages 0 to 3.")
    names = ["cpu_offload", "cpu_offload_params", "offload_optimizer.device", "offload_param.device"]
    targets = [values.pop(f"zero_optimization.{name}", None) for name in names]
    draft.settings["memory.shard"] = _SHARDS[stage]
    if any(target in (True, "cpu", "nvme") for target in targets):
        draft.settings["memory.offload"] = True
    if "nvme" in targets:
        draft.no_equal.append("DeepSpeed's offload to NVMe: samestep offloads to host memory")
    draft.notes.append("Without the memory section, samestep picks the fastest setting that fits.")


def _differ(flag: Any, value: Any) -> bool:
    try:
        return float(flag) != float(value)
    except (TypeError, ValueError):
        return str(flag).lower() != str(value).lower()
