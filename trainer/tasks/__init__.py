"""The built-in tasks, and finding a task by the name in the config."""

import pkgutil

from samestep.configs import Config, Refusal, did_you_mean
from samestep.data.seeds import Stream, reseed
from samestep.trainer.tasks.model import create_model, load_model
from samestep.trainer.tasks.task import Restored, Task, is_built_in, overrides
from samestep.trainer.tasks.user_code import find_code

__all__ = ["Restored", "Task", "create_model", "create_task", "is_built_in", "load_model", "overrides"]

BUILT_IN = {
    "classification": "text.classification:Classification",
    "token_classification": "text.token_classification:TokenClassification",
    "embedding": "text.embedding:Embedding",
    "causal_lm": "text.causal_lm:CausalLM",
    "preference": "text.preference:Preference",
    "seq2seq": "text.seq2seq:Seq2Seq",
    "ctc": "audio.ctc:CTC",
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
    reseed(config.seed, Stream.SETUP)
    task = (kind or find(config.task))(config)
    task.restored_from = restored_from
    if config.data.template and is_built_in(task) and not hasattr(task, "prompt"):
        raise Refusal(f"data.template lays out a prompt, and task {config.task} generates nothing. Use data.input.")
    if config.model.frozen_dtype == "nf4":
        from samestep.trainer.models import nf4

        nf4.require()
    if config.model.lora.rank:
        from samestep.trainer.tasks.hugging_face import HuggingFaceTask  # transformers is slow to import

        if not isinstance(task, HuggingFaceTask):
            raise Refusal(
                f"model.lora is for Hugging Face tasks. Make {config.task} a subclass of "
                "samestep.tasks.HuggingFaceTask, or add adapters in the model's own code."
            )
    return task
