"""The built-in tasks, and finding a task by the name in the config."""

import pkgutil

from samestep.configs import Config, Refusal, did_you_mean
from samestep.data.generators import Purpose, reseed
from samestep.trainer.models.restored import Restored
from samestep.trainer.tasks.model import create_model, load_model
from samestep.trainer.tasks.task import Task
from samestep.trainer.tasks.user_code import find_code

__all__ = ["Restored", "Task", "create_model", "create_task", "load_model"]

BUILT_IN = {
    "classification": "text.classification:Classification",
    "token_classification": "text.token_classification:TokenClassification",
    "embedding": "text.embedding:Embedding",
    "masked_lm": "text.masked_lm:MaskedLM",
    "causal_lm": "text.causal_lm:CausalLM",
    "preference": "text.preference:Preference",
    "seq2seq": "text.seq2seq:Seq2Seq",
    "ctc": "audio.ctc:CTC",
    "audio_classification": "audio.audio_classification:AudioClassification",
    "speech_seq2seq": "audio.speech_seq2seq:SpeechSeq2Seq",
    "image_classification": "vision.image_classification:ImageClassification",
    "vision_lm": "vision.vision_lm:VisionLM",
    "image_lm": "vision.image_lm:ImageLM",
    "audio_visual": "vision.audio_visual:AudioVisual",
}


def find(name: str) -> type[Task]:
    if name in BUILT_IN:
        found = pkgutil.resolve_name(f"{__name__}.{BUILT_IN[name]}")
    elif (found := find_code(name, "task")) is None:
        raise Refusal(
            f"There is no task {name!r}.{did_you_mean(name, BUILT_IN)} "
            f"The built-in tasks are {', '.join(BUILT_IN)}. Name a task of your own as FILE.py:Class."
        )
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise Refusal(f"task is {name}, which is not a subclass of samestep.Task.")
    return found


def create_task(config: Config, kind: type[Task] | None = None, restored_from: Restored | None = None) -> Task:
    reseed(config.seed, Purpose.SETUP)
    task = (kind or find(config.task))(config)
    task.restored_from = restored_from
    if config.data.template and not task.takes_template:
        raise Refusal(f"data.template lays out a prompt, and task {config.task} generates nothing. Use data.input.")
    if config.model.frozen_dtype == "nf4":
        from samestep.trainer.models import nf4

        nf4.require()
    if not task.capabilities.pretrained and config.model.lora.rank:
        raise Refusal(
            f"model.lora is for Hugging Face tasks. Make {config.task} a subclass of "
            "samestep.tasks.HuggingFaceTask, or add adapters in the model's own code."
        )
    return task
