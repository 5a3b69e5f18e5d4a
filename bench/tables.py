"""speed.py's results as Markdown tables and a chart."""

from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

Result = dict[str, Any]

_MAIN = ("classification", "instructions", "summaries", "speech")
_CONTENDERS = ("samestep", "Trainer, best", "Lightning", "Trainer, defaults", "bare DDP")


def best_trainer(results: list[Result], name: str) -> dict[str, Any] | None:
    """The setting that won the first round."""
    tried = [r for r in results if (r["workload"], r["contender"], r["round"]) == (name, "Trainer, best", 0)]
    return min(tried, key=lambda result: result["seconds"])["spec"] if tried else None


def _grouped(results: list[Result]) -> dict[str, dict[str, list[Result]]]:
    groups: dict[str, dict[str, list[Result]]] = {result["workload"]: {} for result in results}
    for result in sorted(results, key=lambda result: _CONTENDERS.index(result["contender"])):
        if result["contender"] != "Trainer, best" or result["spec"] == best_trainer(results, result["workload"]):
            groups[result["workload"]].setdefault(result["contender"], []).append(result)
    return groups


def _median(runs: list[Result], key: str) -> float:
    return float(median(run[key] for run in runs))


def _row(name: str, contender: str, runs: list[Result]) -> list[str]:
    first, rates = runs[0], sorted(run["amount"] / run["seconds"] for run in runs)
    low, rate, high = (f"{r:,.0f}" if r >= 100 else f"{r:.2f}" for r in (rates[0], median(rates), rates[-1]))
    setting = f" ({first['spec']['order']}, {first['spec']['micro']})" if contender == "Trainer, best" else ""
    cold = f" ({first['cold']:.1f} cold)" * (contender == "samestep")
    share = first["flops"] / _median(runs, "seconds") / first["peak_flops"]
    return [
        name,
        contender + setting,
        f"{rate} ({low} to {high})",
        f"{_median(runs, 'job'):.0f}",
        f"{_median(runs, 'first'):.1f}{cold}",
        f"{_median(runs, 'peak') / 2**30:.2f}",
        f"{share:.0%}",
    ]


def tables(results: list[Result]) -> str:
    groups = _grouped(results)
    rows = [
        ["Workload", "Contender", "Tokens or audio s per s", "Job, s", "First step, s", "Peak, GiB", "Of matmul peak"]
    ]
    rows += [["---"] * 7, *(_row(name, *both) for name, group in groups.items() for both in group.items())]
    lines = [*(f"| {' | '.join(row)} |" for row in rows), ""]
    ratios: dict[str, list[float]] = {"the best peer": [], "the Trainer's defaults": []}
    for name, group in groups.items():
        key = {"speech-head": "job", "equal-micro": "peak"}.get(name, "seconds")
        peers = {contender: _median(runs, key) / _median(group["samestep"], key) for contender, runs in group.items()}
        del peers["samestep"]
        lines.append(f"{name}, {key} over samestep's: " + "; ".join(f"{c} {r:.2f}" for c, r in peers.items()))
        if name in _MAIN and "Trainer, defaults" in peers:
            ratios["the best peer"].append(min(peers.values()))
            ratios["the Trainer's defaults"].append(peers["Trainer, defaults"])
    lines += [f"Geometric mean against {peer}: {geometric_mean(found):.2f}" for peer, found in ratios.items() if found]
    return "\n".join(lines)


def chart(results: list[Result], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    groups = {name: group for name, group in _grouped(results).items() if name in _MAIN}
    rcParams["svg.fonttype"] = "none"
    axes = (figure := Figure((7.5, 3), layout="constrained")).subplots()
    for at, (contender, colour) in enumerate(
        zip(_CONTENDERS, ["#0b6e4f", "#5b7c99", "#9db4c8", "#cccccc"], strict=False)
    ):
        speeds = {
            x + 0.2 * (at - 1.5): _median(group["samestep"], "seconds") / _median(group[contender], "seconds")
            for x, group in enumerate(groups.values())
            if contender in group
        }
        axes.bar_label(axes.bar(list(speeds), list(speeds.values()), 0.19, color=colour, label=contender), fmt="%.2f")
    axes.set(xticks=range(len(groups)), xticklabels=list(groups), ylabel="speed, samestep = 1", ylim=(0, 1.15))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None})
