"""Who runs on which workload, and with which settings."""

from collections.abc import Iterator
from typing import Any

from workloads import WORKLOADS  # isort: skip

Spec = dict[str, Any]
Result = dict[str, Any]

OURS, DEFAULTS = "samestep", "Trainer, defaults"


def tried(results: list[Result], name: str, contender: str) -> list[Spec]:
    """Its settings of the first round, the fastest first."""
    runs = [r for r in results if (r["workload"], r["contender"], r["round"]) == (name, contender, 0)]
    return [run["spec"] for run in sorted(runs, key=lambda run: run["seconds"])]


def settings_to_try(name: str, share: int, cuda: bool, results: list[Result]) -> Iterator[tuple[str, list[Spec]]]:
    workload = WORKLOADS[name]
    task, longest = workload.task, workload.max_length * (2 if workload.task == "preference" else 1)
    # 2,048 tokens of SmolLM2 take 7 GiB a rank, and two ranks have to fit in the benchmark machine's memory.
    on_cpu = [micro for micro in (1, 2, 4, 8) if not workload.lora or micro * longest <= 2048]
    micros = sorted({min(micro, share) for micro in ((4, 8, 16, share) if cuda else on_cpu)})
    if task == "preference":
        yield (
            "TRL",
            [
                {"peer": "dpo", "order": order, "micro": micro}
                for order in ("dealt", "group_by_length")
                for micro in micros
            ],
        )
    elif task == "embedding":
        common = {"peer": "sentence_transformers", "order": "sequential", "micro": share}
        yield "sentence-transformers", [common]
        yield (
            "sentence-transformers, cached",
            [common | {"tokens": n} for n in ((8192, 32768) if cuda else (512, 2048))],
        )
    else:
        packed = {"order": "sequential", "packed": True}
        specs: list[Spec] = [
            {"order": order, "micro": micro} for order in ("batch_rebalance", "group_by_length") for micro in micros
        ]
        specs += [packed | {"micro": micros[:3][-1]}] if task == "causal_lm" else []
        yield "Trainer", [{"peer": "trainer"} | spec for spec in specs]
        if task == "causal_lm":  # TRL's trainer is a subclass of the Trainer
            padded = [spec for spec in tried(results, name, "Trainer") if "packed" not in spec]
            yield "TRL", [spec | {"peer": "sft"} for spec in padded[:2]]
            yield "TRL, packing", [{"peer": "sft", "micro": micro} | packed for micro in micros[:2]]


def contenders(name: str, turn: int, ranks: int, cuda: bool, results: list[Result]) -> Iterator[tuple[str, Spec]]:
    """One round. It reads `results` as they come, for TRL and Lightning start from what suited the Trainer."""
    share = WORKLOADS[name].batch // ranks
    yield OURS, {"micro": share} if name == "equal-micro" else {}
    defaults = {"peer": "trainer", "order": "sequential", "micro": min(share, 8)}
    if name == "equal-length":
        yield "bare DDP", {"peer": "bare", "order": "sequential", "micro": share, "tuned": True}
    elif name == "equal-micro":
        yield from (("Trainer", defaults | {"tuned": True}), ("TRL", defaults | {"peer": "sft", "tuned": True}))
    elif name == "speech-head":
        yield "Trainer", {"peer": "trainer", "order": "batch_rebalance", "micro": share if cuda else 1, "tuned": True}
    else:
        for contender, specs in settings_to_try(name, share, cuda, results):
            chosen = tried(results, name, contender)[:1] if turn else specs
            yield from ((contender, spec | {"tuned": True}) for spec in chosen)
    if name in ("classification", "instructions", "summaries", "speech"):
        micro = next((spec["micro"] for spec in tried(results, name, "Trainer")), share)
        yield "Lightning", {"peer": "lightning", "order": "dealt", "micro": micro, "tuned": True}
        yield DEFAULTS, defaults
