"""Every setting, with its type, default, range, meaning and role."""

import functools
import string
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from enum import Flag, auto
from pathlib import Path
from typing import Any, Literal

from samestep.configs.typed import dotted, parse_bytes

Auto = Literal["auto"]
Split = Literal["train", "eval", "test"]

#: In `data.ignore`, it stands for every name. A run that began before that key gets it, and goes on as it was.
AS_BEFORE = "as_before"


class Role(Flag):
    """What a key affects, and where it applies. A key that affects neither rows nor step only chooses the way there."""

    WAY = 0
    ROWS = auto()  # how rows become examples, so prepared data is cached under it
    STEP = auto()  # which step is taken, so a resume may not change it
    PASS = auto()  # which rows go through the model together, so the checks' results are cached under it
    MEMORY = auto()  # what a pass or the model's state takes, so a plan is remembered under it
    SCRIPT = auto()  # it applies to a Loop too
    PER_NODE = auto()  # it may differ between the nodes of a run
    LAUNCHER = auto()  # it is needed before a script starts


WAY, ROWS, STEP, PASS, MEMORY = Role.WAY, Role.ROWS, Role.STEP, Role.PASS, Role.MEMORY
SCRIPT, PER_NODE, LAUNCHER = Role.SCRIPT, Role.PER_NODE, Role.LAUNCHER


def option(
    default: Any, meaning: str, *, low: float | None = None, high: float | None = None, role: Role | None = None
) -> Any:
    """A dataclass field. `low` and `high` are inclusive bounds for numbers. The default `role` is its section's."""
    metadata = {"meaning": meaning, "low": low, "high": high, "role": role}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def section(kind: type, role: Role) -> Any:
    return option(kind(), "", role=role)


@dataclass(frozen=True)
class Lora:
    rank: int | None = option(None, "Set it to train LoRA adapters of this rank.", low=1)
    alpha: float | None = option(None, "The adapters' scale is alpha / rank. Default: twice the rank.", low=1e-9)
    dropout: float = option(0.0, "Dropout on the adapters' input.", low=0, high=1)
    targets: list[str] = option([], "Names of the layers to adapt. Default: every linear layer.")
    merge: bool = option(True, "Export the merged model. If false, export only the adapter.")


@dataclass(frozen=True)
class Model:
    name: str | None = option(None, "A hub id or a folder.", role=STEP | PER_NODE)
    revision: str | None = option(None, "A branch, tag or commit on the hub. Default: `main`.")
    config: dict[str, Any] = option({}, "Overrides for the model's own config.")
    remote_code: bool = option(
        False, "Run Python code that comes with the model. Only for one that you trust.", role=WAY
    )
    new_weights: list[str] = option(
        [], "Patterns of parameter names that may start from random values, as a head does.", role=WAY
    )
    train_only: list[str] = option([], "Patterns of parameter names to train. The rest is frozen.", role=STEP | SCRIPT)
    batch_norm: Literal["auto", "whole_batch", "frozen", "micro_batch"] = option(
        "auto",
        "Whose statistics batch norm takes: the global batch's, the stored ones, or each pass's own. "
        "`auto` is `whole_batch`, or `frozen` for some tasks.",
        role=STEP | PASS | MEMORY | SCRIPT,
    )
    frozen_dtype: Literal["auto", "fp32", "bf16", "fp16", "nf4"] = option(
        "auto", "How weights that do not train are held. `auto` is the run's precision. `nf4` changes the result."
    )
    export_dtype: Literal["fp32", "bf16", "fp16"] = option(
        "fp32", "The precision of the exported weights.", role=SCRIPT
    )
    lora: Lora = Lora()


@dataclass(frozen=True)
class MaxRows:
    train: int | None = option(None, "Use only the first rows of `data.train`.", low=1)
    eval: int | None = option(None, "Use only the first rows of `data.eval`.", low=1)
    test: int | None = option(None, "Use only the first rows of `data.test`.", low=1)


@dataclass(frozen=True)
class Data:
    train: str | list[str] | None = option(
        None, "The training rows: files or globs, from the working directory.", role=PER_NODE
    )
    eval: str | list[str] | dict[str, str | list[str]] | None = option(
        None, "The rows to evaluate on. A mapping gives several sets by name.", role=PER_NODE
    )
    test: str | list[str] | None = option(None, "The rows to predict. They need no target column.", role=PER_NODE)
    weights: list[float] = option([], "Mix the entries of `data.train`: each one's share of the rows.", role=STEP)
    stream: bool = option(False, "Read and encode training rows only when their step is near.", role=STEP)
    holdout: float | None = option(
        None, "With no `data.eval`: training rows to evaluate on instead, or their share.", low=1e-9, role=STEP
    )
    input: str | list[str] = option("text", "The input column, or a list of columns.")
    target: str | None = option("label", "The target column.")
    prefix: str = option("", 'Text to put before each input, such as `"summarize: "`.')
    template: str | None = option(
        None, 'The prompt, in place of `data.input`: text with `{COLUMN}` in it, such as `"Q: {question}\\nA: "`.'
    )
    media_folder: str | None = option(
        None, "Where media paths start, seen from the table's own folder. Default: there.", role=ROWS
    )
    pixel_range: list[float] = option(
        [], "The values of black and white in images of over 8 bits, such as `[0, 4095]`."
    )
    max_length: int | Auto = option("auto", "Most tokens in an input. `auto` is the model's own limit.", low=4)
    max_target_length: int | Auto = option(
        "auto",
        "Most tokens in a generated answer or a seq2seq target. `auto` cuts no target, and has room for the longest.",
        low=2,
    )
    max_rows: MaxRows = section(MaxRows, ROWS | SCRIPT)
    skip_bad: bool = option(False, "Skip and count bad rows. Otherwise they stop the run.", role=ROWS | SCRIPT)
    ignore: list[str] = option(
        [], "Columns and other parts of the data that may go unused, as refusals name them.", role=ROWS | SCRIPT
    )
    encoding: str | None = option(
        None, "Of all text files, such as `cp1252`. Default: detected for each file.", role=ROWS
    )
    separator: str | None = option(
        None, "Between the cells of a line. Default: the one that the header has.", role=ROWS
    )
    quotes: bool | Auto = option("auto", "Whether quotes enclose cells. If false, they are just text.", role=ROWS)
    columns: list[str] = option([], "The names of the columns, for files without a header.", role=ROWS)
    keep: list[str] = option(
        [], "Columns of `data.test`, such as an id, that `predict` copies to its output.", role=WAY
    )
    shuffle: bool = option(True, "Take the training groups in a new order each epoch.", role=STEP | SCRIPT)
    workers: int | Auto = option("auto", "Processes per rank that load steps ahead.", low=0, role=SCRIPT | PER_NODE)

    @property
    def inputs(self) -> list[str]:
        if self.template:
            return list(dict.fromkeys(column for _, column in self.layout if column))
        return [self.input] if isinstance(self.input, str) else self.input

    @property
    def layout(self) -> list[tuple[str, str | None]]:
        """The template's pieces: some text, and the column that follows it."""
        return [(text, column) for text, column, _, _ in string.Formatter().parse(self.template or "")]

    def mixed(self) -> list["Data"]:
        """The settings of each source of a mixture. Without weights, all of `train` is one."""
        entries = self.paths("train") if self.weights else ()
        return [replace(self, train=entry, weights=[]) for entry in entries] or [self]

    def ignores(self, part: str) -> bool:
        return part in self.ignore or AS_BEFORE in self.ignore

    def paths(self, split: Split) -> list[str]:
        if isinstance(given := getattr(self, split), dict):
            return [path for each in self.eval_sets().values() for path in each.paths(split)]
        return [given] if isinstance(given, str) else given or []

    def eval_sets(self) -> dict[str | None, "Data"]:
        """The settings of each eval set, by its name if it has one."""
        if not isinstance(self.eval, dict):
            return {None: self}
        return {name: replace(self, eval=files) for name, files in self.eval.items()}


_USUAL_SIZE = 32


@dataclass(frozen=True)
class Batch:
    size: int | None = option(_USUAL_SIZE, "Rows per optimizer step, over all ranks.", low=1)
    tokens: int | None = option(
        None, "In place of `batch.size`: most tokens or frames per optimizer step, without padding.", low=1
    )
    eval_size: int | None = option(
        None,
        "Rows per batch of eval and test. Default: `batch.size`, or more to generate.",
        low=1,
        role=MEMORY | SCRIPT,
    )
    micro: int | Auto = option(
        "auto", "Most rows in one forward pass. Accumulation follows from it.", low=1, role=MEMORY | SCRIPT
    )
    group: int = option(1, "Consecutive rows that the model needs together. A task may set it.", low=1)
    together: int | None = option(
        None,
        "Rows in each pass, the same on any machine. For models whose rows influence each other.",
        low=1,
        role=STEP | PASS | MEMORY | SCRIPT,
    )
    uneven: bool = option(False, "Allow a size that the ranks do not divide.", role=SCRIPT)
    by_speed: bool = option(True, "A rank that is steadily slower gets fewer rows.", role=SCRIPT)

    def __post_init__(self) -> None:
        if self.size is None and self.tokens is None:
            object.__setattr__(self, "size", _USUAL_SIZE)

    def size_of(self, split: str) -> int:
        return (split != "train" and self.eval_size) or self.size or _USUAL_SIZE


@dataclass(frozen=True)
class Optim:
    name: Literal["adamw", "adamw8bit", "sgd", "adafactor"] = option(
        "adamw", "The optimizer. `adamw8bit` needs bitsandbytes."
    )
    lr: float = option(5e-5, "The peak learning rate.", low=0)
    lr_factors: dict[str, float] = option({}, "Learning rate factors by parameter pattern. The first match applies.")
    betas: list[float] = option([0.9, 0.999], "AdamW's decay rates.")
    eps: float = option(1e-8, "AdamW's epsilon.", low=1e-30)
    momentum: float = option(0.0, "SGD's momentum.", low=0, high=1)
    weight_decay: float = option(0.0, "Applies to matrices, not to biases or norms.", low=0)
    clip: float | None = option(1.0, "The largest gradient norm, or null for no clipping.", low=1e-12)
    schedule: Literal["linear", "cosine", "constant", "wsd"] = option(
        "linear", "The learning rate after warm-up. `wsd` holds the peak, and falls linearly during `optim.decay`."
    )
    warmup: float = option(0, "Warm-up steps or, below 1, their share of all steps.", low=0)
    decay: float = option(0.1, "For `wsd`: the last steps or, below 1, their share of all steps.", low=0)
    min_lr: float = option(0.0, "The learning rate that the schedule falls to.", low=0)
    ema: float | None = option(
        None,
        "Decay of a moving average of the weights, such as 0.999. The average is evaluated and exported.",
        low=0,
        high=1,
        role=STEP | SCRIPT,
    )


@dataclass(frozen=True)
class Run:
    dir: str = option(
        "runs/NAME", "The run's folder. NAME is that of the config file or recipe.", role=SCRIPT | PER_NODE
    )
    epochs: int = option(3, "Passes over the training rows.", low=1)
    steps: int | None = option(None, "Optimizer steps. Wins over `run.epochs`.", low=1)
    compile: bool | Literal["auto"] = option(
        "auto", "Run the model's blocks through `torch.compile`. `auto` [decides by the run](geometry.md#compiling)."
    )
    randomness: Literal["by_example", "by_pass"] = option(
        "by_example", "`by_pass` takes torch's own generators and fused dropout, so cuts agree only statistically."
    )
    accept_changes: bool = option(
        False, "Go on although the script, its arguments, the task's code or other state is not as it was saved."
    )
    restarts: int = option(
        3, "How often the ranks are restarted after one of them dies.", low=0, role=SCRIPT | LAUNCHER
    )
    hang_timeout: float = option(600, "Seconds without any progress that count as a hang.", low=1)
    dead_steps: int | None = option(5, "So many steps in a row with a gradient of exactly 0 end the run.", low=1)

    @property
    def folder(self) -> Path:
        return Path(self.dir).expanduser()


@dataclass(frozen=True)
class Log:
    every: int = option(10, "Steps between training records.", low=1)
    profile: bool = option(False, "Write a trace of three steps to `logs/`, as `--profile` does.")
    trackers: list[Literal["tensorboard", "mlflow"]] = option([], "Where the metrics go, besides wandb.")
    samples: bool = option(False, "Send a few eval rows and their predictions to the trackers.")


@dataclass(frozen=True)
class Eval:
    every: int | None = option(None, "Steps between evaluations. Default: each epoch.", low=1)
    at_start: bool = option(False, "Also evaluate before step 1.")
    best: str | None = option(
        None, "Export the model that is best by this metric, such as `loss` or `news/loss`.", role=STEP | SCRIPT
    )
    patience: int | None = option(None, "Stop after this many evaluations without a new best.", low=1, role=SCRIPT)
    metrics: list[str] = option([], "Functions of your own that give metrics, each as `FILE.py:name`.")
    beams: int = option(1, "Beams for generation, in eval and predict. 1 is greedy.", low=1, role=MEMORY)


@dataclass(frozen=True)
class Checkpoint:
    every: int | None = option(None, "Steps between checkpoints. Default: every 10 minutes.", low=1)
    keep: int = option(2, "How many of the newest to keep. The best is kept besides.", low=1)


@dataclass(frozen=True)
class Memory:
    limit: str = option(
        "auto", "What one rank may use, such as `11GiB`. `auto` is what is free.", role=MEMORY | SCRIPT | PER_NODE
    )
    shard: Literal["auto", "none", "optimizer", "full"] = option(
        "auto", "`optimizer` divides gradients and optimizer state among the ranks; `full` the weights too."
    )
    within_node: bool | Auto = option("auto", "Shard within each node, and keep a copy on every node.")
    offload: bool | Auto = option("auto", "Keep the optimizer and do its update on the CPU.")
    recompute: bool | Auto = option("auto", "Activation checkpointing: recompute activations during backward.")
    tiles: bool | Auto = option("auto", "Run feed-forward layers and norms on some of the tokens at a time.")
    offload_activations: bool | Auto = option("auto", "Let the blocks' inputs wait in host memory for backward.")
    context_parallel: int | Auto = option(
        "auto", "Over how many ranks each pass is split. `auto` splits only the rows that no rank can hold.", low=1
    )

    @property
    def limit_bytes(self) -> int | None:
        return None if self.limit == "auto" else parse_bytes(self.limit)


@dataclass(frozen=True)
class Wandb:
    mode: Literal["auto", "online", "offline", "disabled"] = option(
        "auto", "`auto` is online if you are logged in. A run that cannot reach the server is recorded offline."
    )
    project: str = option("samestep", "The wandb project. `WANDB_PROJECT` replaces the default.")
    name: str | None = option(None, "The run's name. Default: `WANDB_NAME`, else the name of the run's folder.")
    entity: str | None = option(None, "The user or team. Default: `WANDB_ENTITY`, else that of your login.")
    tags: list[str] = option([], "The run's tags. Default: `WANDB_TAGS`.")


@dataclass(frozen=True)
class Slurm:
    partition: str | None = option(None, "The partition.")
    account: str | None = option(None, "The account.")
    time: str | None = option(None, "The time limit of one allocation, such as `12:00:00`.")
    nodes: int = option(1, "Nodes, unless `--nodes` is given.", low=1)
    gpus: int = option(1, "GPUs per node, unless `--gpus` is given.", low=1)
    gpu_type: str | None = option(None, "Such as `a100`.")
    cpus: int | None = option(None, "CPUs per node. Default: 4 for each GPU.", low=1)
    memory: str | None = option(None, "Memory per node, such as `64G`. Default: what the plan needs.")
    warn_seconds: int = option(180, "How long before the time limit to save. Allow for a step and a save.", low=1)
    setup: list[str] = option([], "Shell lines to run first, such as `module load cuda`.")
    options: dict[str, Any] = option({}, "Any other sbatch option by its long name. `true` for a bare flag.")


@dataclass(frozen=True)
class Config:
    task: str = option("classification", "A built-in task, `FILE.py:Class` or `module:Class`.", role=STEP)
    options: dict[str, Any] = option({}, "The task's own options.", role=STEP | ROWS)
    seed: int = option(
        0,
        "Decides new weights, the data order, and every random number of training.",
        low=0,
        high=2**32 - 1,
        role=STEP | SCRIPT,
    )
    device: Literal["auto", "cuda", "cpu"] = option(
        "auto", "`auto` takes GPUs if there are any.", role=SCRIPT | PER_NODE
    )
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = option(
        "auto",
        "`auto` is bf16 if all GPUs have it, else fp16, and fp32 on CPU. `tf32` is fp32 with TF32 products.",
        role=SCRIPT,
    )
    model: Model = section(Model, STEP)
    data: Data = section(Data, STEP | ROWS)
    batch: Batch = section(Batch, STEP | MEMORY | SCRIPT)
    optim: Optim = section(Optim, STEP)
    run: Run = section(Run, SCRIPT)
    log: Log = section(Log, SCRIPT)
    eval: Eval = section(Eval, WAY)
    checkpoint: Checkpoint = section(Checkpoint, SCRIPT)
    memory: Memory = section(Memory, MEMORY | SCRIPT)
    wandb: Wandb = section(Wandb, SCRIPT | PER_NODE)
    slurm: Slurm = section(Slurm, SCRIPT | PER_NODE | LAUNCHER)

    def batch_norm(self, task_freezes: bool) -> str:
        """`model.batch_norm`, with `auto` resolved."""
        if self.model.batch_norm != "auto":
            return self.model.batch_norm
        return "frozen" if task_freezes else "micro_batch" if self.batch.together else "whole_batch"


@functools.cache
def role_of(key: str) -> Role:
    """The role of a dotted key: its own, or else that of the nearest section around it."""
    role, kind = WAY, Config
    for name in key.split("."):
        known = {each.name: each for each in fields(kind)} if is_dataclass(kind) else {}
        if name not in known:  # an entry of a mapping, or a key of an earlier release
            break
        own, kind = known[name].metadata.get("role"), known[name].type  # type: ignore[assignment]
        role = role if own is None else own
    return role


def settings_with(role: Role, config: Config, *, wanted: bool = True) -> dict[str, Any]:
    """The dotted keys and the values of the settings that have this role or, if it is not `wanted`, that lack it."""
    return {key: value for key, value in dotted(asdict(config)) if (role in role_of(key)) == wanted}
