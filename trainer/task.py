"""What differs between kinds of model. This is the only class that a user implements."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.utils.data import default_collate

from samestep.configs import typed
from samestep.configs.errors import Refusal
from samestep.configs.schema import Config, Split
from samestep.data.sizes import Size
from samestep.trainer.parallel.blocks import find_blocks


class Task:
    """Write `dataset`, `model` and `loss`. The rest has defaults."""

    #: A dataclass that says which keys the config's `options` may hold.
    Options: ClassVar[type | None] = None
    #: How many consecutive rows the model needs together.
    group: int = 1
    #: The scores for which `eval.best` keeps the lowest. For all others it keeps the highest.
    minimise: tuple[str, ...] = ("loss", "perplexity", "wer", "cer", "mse", "mae")

    # The rest of these attributes serve the built-in tasks.
    _scores: tuple[str, ...] | None = None  # what `metrics` returns, if known in advance
    _unit = "tokens"  # of Size.length
    _one_at_a_time: bool = False  # the model cannot take a padded batch
    _takes_lora = False
    _has_plain_path = False
    _built_in = False
    _home: Path | None = None  # a folder of this run to take the tokenizer and the labels from
    _stored: dict[str, bool] | None = None  # the tensors of the checkpoint that the weights come from: does each train?
    _warnings: tuple[str, ...] = ()
    _plain = False  # `loss` takes the model's own forward pass with no shortcut, and gets one row at a time

    def __init__(self, config: Config) -> None:
        self.config = config
        self.options: Any = typed.build(self.Options or typed.Nothing, config.options, "options.")

    def dataset(self, split: Split) -> Any:
        """A map-style data set for "train", "eval" or "test", or None if there is no such split."""
        raise Refusal(f"{type(self).__name__} needs a method dataset(self, split).")

    def model(self) -> nn.Module:
        """The model to train, on the CPU."""
        raise Refusal(f"{type(self).__name__} needs a method model(self).")

    def loss(self, model: Any, batch: Any) -> Tensor:
        """The SUM of the batch's loss terms. samestep divides, once, by their count over all ranks."""
        raise Refusal(f"{type(self).__name__} needs a method loss(self, model, batch).")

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
        """Scores from the predictions of all eval rows, which come in the data set's order."""
        return {}

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, Sequence[Any] | Tensor | None]:
        """The loss, and the predictions for `metrics`. Override it to get both from one pass."""
        return self.loss(model, batch), self.predict(model, batch) if self._has("metrics") else None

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

    def _download(self, splits: Sequence[Split]) -> None:
        """Fetch all that the task will need from the hub, weights included."""

    def _keep(self, folder: Path) -> None:
        """Save what `_home` needs, so that a run resumes and exports without `model.name`."""

    def _is_same_model(self) -> bool:
        """Whether `model.name` has the weights that the run in `_home` began with."""
        return False

    def _try_export(self, folder: Path) -> bool:
        """Write what needs no model. Returns whether that shows that `export` will work."""
        return False

    def _outputs(self, model: Any, batch: Any) -> list[Tensor]:
        """What scores and predictions are made from, summed over the rows."""
        return []

    def _warn(self, message: str) -> None:
        """For a warning that the closing summary repeats."""
        if message not in self._warnings:
            self._warnings += (message,)
            logging.getLogger("samestep").warning(message)

    def _cautions(self, precision: str) -> list[str]:
        """Warnings for the start of a run."""
        return []

    def _labels(self, dataset: Any) -> dict[str, int]:
        """How many rows each class has, most first."""
        return {}

    def _sample(self, example: Any, prediction: Any) -> dict[str, Any]:
        """An eval example and its prediction as a person would look at them: texts and images by name."""
        return {}

    def _question(self, example: Any) -> Any:
        """An eval example as `predict` takes it, for a task whose `evaluate` does not predict."""
        return example

    def _try(self, model: Any, batch: Any) -> Any:
        """`predict` for a `_question`. It may be shorter."""
        return self.predict(model, batch)

    def _model_key(self) -> str | None:
        """All that decides the model's shapes, if that is known. Memory estimates are cached under it."""
        return None

    def _generation_bytes(self, rows: int, length: int, split: Split) -> int:
        """What generating adds to a forward pass."""
        return 0

    def _has(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Task, method)


def summed_loss(task: Task, model: nn.Module, batch: Any) -> Tensor:
    value = task.loss(model, batch)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise Refusal(f"{type(task).__name__}.loss must return one number: the sum over the batch.")
    return value.sum()
