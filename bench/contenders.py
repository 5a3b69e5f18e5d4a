"""Who runs on which workload, and with which settings."""

from collections.abc import Iterator
from typing import Any

from ablations import ABLATIONS  # isort: skip
from workloads import WORKLOADS  # isort: skip

Spec = dict[str, Any]
Result = dict[str, Any]

OURS, DEFAULTS, WITHOUT = "samestep", "Trainer, defaults", "without "


def best_setting(results: list[Result], name: str, contender: str) -> Spec | None:
    """The one that won the first round."""
    tried = [r for r in results if (r["workload"], r["contender"], r["round"]) == (name, contender, 0)]
    return min(tried, key=lambda result: result["seconds"])["spec"] if tried else None


def settings_to_try(name: str, share: int, cuda: bool) -> dict[str, list[Spec]]:
    task = WORKLOADS[name].task
    micros = sorted({min(micro, share) for micro in ((4, 8, 16, share) if cuda else (1, 2, 4, 8))})
    if task == "preference":
        return {"TRL": [{"peer": "dpo", "order": "dealt", "micro": micro} for micro in micros]}
    if task == "embedding":
        cached = [{"tokens": tokens} for tokens in ((8192, 32768) if cuda else (512, 2048))]
        common = {"peer": "sentence_transformers", "order": "sequential", "micro": share}
        return {"sentence-transformers, cached": [common | spec for spec in cached], "sentence-transformers": [common]}
    specs: list[Spec] = [{"order": "batch_rebalance", "micro": micro} for micro in micros]
    specs += [{"order": "group_by_length", "micro": micro} for micro in micros[1:]]
    if task != "causal_lm":
        return {"Trainer": [{"peer": "trainer"} | spec for spec in specs]}
    packed = {"order": "sequential", "packed": True}
    return {
        "Trainer": [{"peer": "trainer"} | spec for spec in (*specs, packed | {"micro": micros[-2]})],
        "TRL": [{"peer": "sft"} | spec for spec in specs],
        "TRL, packing": [{"peer": "sft", "micro": micro} | packed for micro in micros[:2]],
    }


def contenders(name: str, turn: int, ranks: int, cuda: bool, results: list[Result]) -> Iterator[tuple[str, Spec]]:
    """One round. It reads `results` as they come, for Lightning takes the micro-batch that suited the Trainer."""
    share = WORKLOADS[name].batch // ranks
    yield OURS, {"micro": share} if name == "equal-micro" else {}
    yield from (
        (WITHOUT + what, {"without": what}) for what, ablation in ABLATIONS.items() if name in ablation.workloads
    )
    defaults = {"peer": "trainer", "order": "sequential", "micro": min(share, 8)}
    if name == "equal-length":
        yield "bare DDP", {"peer": "bare", "order": "sequential", "micro": share, "tuned": True}
    elif name == "equal-micro":
        yield from (("Trainer", defaults | {"tuned": True}), ("TRL", defaults | {"peer": "sft", "tuned": True}))
    elif name == "speech-head":
        yield "Trainer", {"peer": "trainer", "order": "batch_rebalance", "micro": share if cuda else 1, "tuned": True}
    else:
        for contender, specs in settings_to_try(name, share, cuda).items():
            best = best_setting(results, name, contender) if turn else None
            yield from ((contender, spec | {"tuned": True}) for spec in ([best] if best else specs))
    if name in ("classification", "instructions", "summaries", "speech"):
        micro = (best_setting(results, name, "Trainer") or {"micro": share})["micro"]
        yield "Lightning", {"peer": "lightning", "order": "dealt", "micro": micro, "tuned": True}
        yield DEFAULTS, defaults
