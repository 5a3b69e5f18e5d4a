"""What differs between kinds of model. This is the only class that a user implements."""

from collections.abc import Sequence
from dataclasses import make_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import default_collate

from samestep.configs import Config, Refusal, Split, typed
from samestep.data.sources.examples import Size
from samestep.trainer.models.restored import Restored
from samestep.trainer.step.loss import Outputs, Sums
from samestep.trainer.step.parallel.blocks import find_blocks
from samestep.trainer.step.passes import running
from samestep.trainer.tasks.capabilities import Capabilities, capabilities_of


class Task:
    """Write `dataset`, `model` and `loss`. The rest has defaults."""

    #: A dataclass that says which keys the config's `options` may hold.
    Options: ClassVar[type | None] = None
    #: How many consecutive rows the model needs together.
    group: int = 1
    #: The metrics for which `eval.best` keeps the lowest. For all others it keeps the highest.
    minimise: tuple[str, ...] = ("loss", "perplexity", "wer", "cer", "mse", "rmse", "mae", "nll", "ppl", "error")
    #: The names that `metrics` returns, so that `eval.best` is checked before training. "perplexity" is computed.
    metric_names: tuple[str, ...] | None = None
    #: What `Size.length` counts, for messages.
    length_unit: str = "tokens"
    #: The model cannot take a padded batch, so each micro-batch is one row.
    one_at_a_time: bool = False
    #: Whether `loss` drops its shortcuts when `plain_path` is set. Before step 1, both ways are compared.
    has_plain_path: bool = False
    #: Whether a packed pass may be split over ranks. Its loss has to come from `token_loss` or `token_log_probs`.
    splits_rows: bool = False
    #: Whether `predict` only generates, from tokens alone. It may then get more rows than fit at a time.
    refills_slots: bool = False
    #: The least test rows that a rank loads at a time. Each new token reads all weights, however few the rows are.
    generated_rows: int = 0
    #: False if `evaluate` generates, which takes padded rows.
    packs_eval_rows: bool = True
    #: Whether `model.frozen_dtype: auto` may hold frozen weights in half precision. Not if the task updates them.
    narrows_frozen: bool = False
    #: The model's activations do not fit into fp16, so `precision: auto` takes fp32 on a GPU that lacks bf16.
    overflows_fp16: bool = False
    #: Whether `model.batch_norm: auto` means `frozen`.
    freezes_batch_norm: bool = False
    #: Its passes follow from the config and its own source files alone. Their checks and estimates are then cached.
    #: A subclass that has further methods has to say so again.
    self_contained: bool = False
    #: Whether `data.template` has an effect.
    takes_template: bool = True
    #: Set by samestep for a run that has begun.
    restored_from: Restored | None = None

    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: Any = typed.build(self.Options or make_dataclass("NoOptions", []), config.options, "options.")

    @cached_property
    def capabilities(self) -> Capabilities:
        return self._find_capabilities()

    def _find_capabilities(self) -> Capabilities:
        return capabilities_of(self, Task)

    @property
    def plain_path(self) -> bool:
        """Whether the pass that is under way is one row, which goes through the model's own forward pass."""
        return running().micro.unoptimised

    def dataset(self, split: Split) -> Any:
        """A map-style dataset for "train", "eval" or "test", or None if there is no such split."""
        raise Refusal(f"{type(self).__name__} needs a method dataset(self, split).")

    def model(self) -> nn.Module:
        """The model to train, on the CPU."""
        raise Refusal(f"{type(self).__name__} needs a method model(self).")

    def loss(self, model: Any, batch: Any) -> Sums:
        """The SUM of the batch's loss terms. samestep divides, once, by their count over all ranks.

        It may also be a mapping of named sums. All are logged, and "loss" is trained.
        """
        raise Refusal(f"{type(self).__name__} needs a method loss(self, model, batch).")

    def outputs(self, model: Any, batch: Any) -> Outputs:
        """For `step_loss`: a tensor, or several in a dict or a tuple, with an entry for each row."""
        raise Refusal(f"{type(self).__name__} has a method step_loss, and so needs outputs(self, model, batch).")

    def step_loss(self, model: Any, outputs: Outputs) -> Sums:
        """In place of `loss`, for one that couples examples: the loss of the whole step, from all its `outputs`.

        It is trained as it is, so it is usually a mean. It may also be a mapping of named values.
        """
        raise NotImplementedError

    def size(self, example: Any) -> Size:
        """An example's length and its number of loss terms, if they are not both 1."""
        return Size()

    def collate(self, examples: list[Any]) -> Any:
        """One micro-batch from its examples. samestep moves it to the device."""
        return default_collate(examples)

    def predict(self, model: Any, batch: Any) -> Sequence[Any] | Tensor:
        """One prediction per row, or per group: anything that JSON can hold, or a PIL image."""
        raise Refusal(f"{type(self).__name__} needs a method predict(self, model, batch).")

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        """Metrics from the predictions of all eval rows, which come in the dataset's order."""
        return {}

    def evaluate(self, model: Any, batch: Any) -> tuple[Sums | Outputs, Sequence[Any] | Tensor | None]:
        """The `loss` or the `outputs`, and the predictions for `metrics`. Override it to get both from one pass."""
        first = self.outputs if self.capabilities.has_step_loss else self.loss
        return first(model, batch), self.predict(model, batch) if self.capabilities.predicts_in_eval else None

    def blocks(self, model: Any) -> list[nn.Module]:
        """The parts to shard and to recompute one at a time. Every row must go through all of them."""
        return find_blocks(model)

    def export(self, model: Any, folder: Path) -> None:
        """Write the trained model into `folder`, which exists and is empty."""
        save_model(model, str(folder / "model.safetensors"))

    def load(self, folder: Path) -> nn.Module:
        """Read what `export` wrote."""
        model = self.model()
        load_model(model, folder / "model.safetensors")
        return model

    def create_optimizer(self, model: Any) -> Optimizer | None:
        """An optimizer in place of the config's. The schedule scales the learning rate of each of its groups."""
        return None

    def after_step(self, model: Any, step: int) -> None:
        """Called on every rank after each update."""

    def state_dict(self) -> dict[str, Any]:
        """What to save with each checkpoint. It has to be the same on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        raise Refusal(f"{type(self).__name__} has a method state_dict, and so needs load_state_dict(self, state).")

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        """An eval example as a person would look at it: texts and images by name. `prediction` is `evaluate`'s."""
        return {}

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        """A training example as the model gets it: pieces of text, and for each whether it is learnt."""
        return []

    def fetch_files(self, splits: Sequence[Split]) -> None:
        """Download all that the task will need. One rank of each node calls it, and so does `samestep slurm`."""

    def save_assets(self, folder: Path) -> None:
        """Save what a resume needs besides weights, such as a vocabulary. It returns as `restored_from.folder`."""

    def has_same_weights(self) -> bool:
        """Whether a changed `model.name` holds the weights that the run in `restored_from` began with."""
        return False

    def startup_warnings(self, precision: str) -> list[str]:
        return []

    def check_model(self, model: Any, batch: Any) -> None:
        """Raise a Refusal if the model cannot learn the task. It gets one row before step 1, in eval mode and fp32."""

    def shortened(self, example: Any, most: int) -> Any:
        """An example of about `most` tokens, for the checks. Only a self-contained task is asked."""
        return example

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        """What predictions are made from, summed over the rows. The checks compare it with and without shortcuts."""
        return []

    def model_key(self) -> str | None:
        """A hash of all that decides the model's shapes and passes. Memory estimates and checks are cached under it."""
        return None

    def generation_bytes(self, rows: int, length: int, split: Split) -> int:
        """What generating adds to a forward pass, for the memory plan."""
        return 0
