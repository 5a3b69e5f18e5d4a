"""speed.py's results as Markdown tables and a chart."""

from pathlib import Path
from statistics import geometric_mean, median

from contenders import DEFAULTS, OURS, Result, tried  # isort: skip
from workloads import WORKLOADS  # isort: skip

Runs = dict[str, list[Result]]  # of one workload, by contender

_HEADER = [
    "Workload",
    "Contender",
    "Tokens or audio s per s",
    "samestep's lead",
    "First step, s",
    "Peak, GiB",
    "Of matmul peak",
]
_MAIN = ("classification", "instructions", "summaries", "speech", "lora", "lora-prompt", "dpo", "embeddings")
# In these, samestep skips some of the arithmetic that is counted as useful.
_SPARING = ("classification", "equal-length", "lora-prompt", "dpo", "speech-head")


def _grouped(results: list[Result]) -> dict[str, Runs]:
    """Each contender at its best setting."""
    groups: dict[str, Runs] = {name: {} for name in WORKLOADS}
    for result in results:
        if result["spec"] == tried(results, result["workload"], result["contender"])[0]:
            groups[result["workload"]].setdefault(result["contender"], []).append(result)
    return {name: group for name, group in groups.items() if len(group) > 1}


def _median(runs: list[Result], key: str) -> float:
    return float(median(run[key] for run in runs))


def _leads(group: Runs, contender: str) -> list[float]:
    """How many times as fast samestep was, in each round."""
    return [theirs["seconds"] / ours["seconds"] for ours, theirs in zip(group[OURS], group[contender], strict=False)]


def _ranged(values: list[float], form: str = ".2f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _best_peer(group: Runs) -> str:
    peers = [contender for contender in group if contender != OURS]
    return min(peers, key=lambda contender: median(_leads(group, contender)))


def _row(name: str, contender: str, group: Runs) -> list[str]:
    runs, first = group[contender], group[contender][0]
    rates, spec = [run["amount"] / run["seconds"] for run in runs], first["spec"]
    peak = max(run["peak_flops"] for others in group.values() for run in others)  # a busy host only lowers it
    setting = "packed" if spec.get("packed") else spec.get("order")
    setting = f"{spec['tokens']} tokens" if "tokens" in spec else setting and f"{setting}, {spec['micro']}"
    return [
        name * (contender == OURS),
        contender + (f" ({setting})" if setting and contender != DEFAULTS else ""),
        _ranged(rates, ",.0f" if min(rates) >= 100 else ".1f"),
        "" if contender == OURS else _ranged(_leads(group, contender)),
        f"{_median(runs, 'first'):.1f}" + f" ({first['cold']:.1f} cold)" * (contender == OURS),
        f"{_median(runs, 'peak') / 2**30:.2f}",
        f"{median(run['flops'] / run['seconds'] for run in runs) / peak:.0%}" * (name not in _SPARING),
    ]


def tables(results: list[Result]) -> str:
    groups = _grouped(results)
    rows = [_row(name, contender, group) for name, group in groups.items() for contender in group]
    parts = ["\n".join(f"| {' | '.join(row)} |" for row in (_HEADER, ["---"] * len(_HEADER), *rows))]
    for hardware in dict.fromkeys(result["on"] for result in results):
        parts += [f"On {hardware}: {', '.join(dict.fromkeys(r['workload'] for r in results if r['on'] == hardware))}"]
    main = [group for name, group in groups.items() if name in _MAIN]
    best = [median(_leads(group, _best_peer(group))) for group in main]
    defaults = [median(_leads(group, DEFAULTS)) for group in main if DEFAULTS in group]
    for peer, leads in {"the best peer": best, DEFAULTS: defaults}.items():
        parts += [f"Against {peer}, geometric mean of {len(leads)}: {geometric_mean(leads):.2f}"] if leads else []
    return "\n\n".join(parts)


def chart(results: list[Result], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    groups = {name: group for name, group in _grouped(results).items() if name in _MAIN}
    leads = [median(_leads(group, _best_peer(group))) for group in groups.values()]
    labels = [f"{name}, against {_best_peer(group)}" for name, group in groups.items()]
    rcParams["svg.fonttype"] = "none"
    axes = (figure := Figure((7.5, 3), layout="constrained")).subplots()
    axes.bar_label(axes.barh(labels, leads, color="#0b6e4f"), fmt="%.2f", padding=3)
    axes.axvline(1, color="#888888", linewidth=1)
    axes.set(xlabel="samestep's speed, with the best peer at 1")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
