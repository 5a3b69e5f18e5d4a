"""All that a task can be built from. The built-in tasks import only this and each other.

They are here too, by the names of their classes, such as `CausalLM`. Each loads on first use.
"""

from typing import TYPE_CHECKING

from samestep.configs.errors import Refusal, did_you_mean
from samestep.configs.schema import Split, option
from samestep.data.batches import pad, padded_inputs
from samestep.data.packing import opening_of
from samestep.data.readers.media import read_audio, read_image, read_video
from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.encoded import Encoded, TokenCounts
from samestep.data.sources.examples import Size
from samestep.trainer import tasks as _tasks
from samestep.trainer.models.families import quirks
from samestep.trainer.models.files import Pretrained
from samestep.trainer.models.frozen_cache import frozen_output
from samestep.trainer.models.token_loss import token_log_probs, token_loss, token_targets
from samestep.trainer.models.tokenizing import without_tokens
from samestep.trainer.tasks.generative import GenerativeTask
from samestep.trainer.tasks.hugging_face import HuggingFaceTask
from samestep.trainer.tasks.table import TableTask
from samestep.trainer.tasks.user_code import find_code

__all__ = [  # noqa: RUF022
    "TableTask", "HuggingFaceTask", "GenerativeTask", "Pretrained",
    "Split", "Row", "BadRow", "Encoded", "TokenCounts", "Size", "read_audio", "read_image", "read_video",
    "without_tokens", "opening_of", "pad", "padded_inputs",
    "token_targets", "token_loss", "token_log_probs", "frozen_output",
    "quirks", "option", "find_code", "Refusal", "did_you_mean",
]  # fmt: skip


if not TYPE_CHECKING:  # which would take any name for one of them

    def __getattr__(name: str) -> type:
        for task, place in _tasks.BUILT_IN.items():
            if place.endswith(f":{name}"):
                return _tasks.find(task)
        raise AttributeError(f"module 'samestep.tasks' has no attribute {name!r}")
