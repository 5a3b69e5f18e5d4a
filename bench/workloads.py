"""The benchmark's workloads, shared by samestep and its peers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Workload:
    task: str
    model: str
    file: str  # within the data folder
    inputs: tuple[str, ...]
    target: str
    batch: int
    prefix: str = ""
    head_only: bool = False

    def settings(self, data: Path) -> dict[str, Any]:
        """As a samestep config."""
        trained = ["lm_head"] if self.head_only else ["lm_head", ".encoder.", "feature_projection", "masked_spec"]
        return {
            "task": self.task,
            "model": {"name": self.model, "train_only": trained if self.task == "ctc" else []},
            "data": {
                "train": str(data / self.file),
                "input": list(self.inputs),
                "target": self.target,
                "prefix": self.prefix,
            },
            "batch": {"size": self.batch},
            "wandb": {"mode": "disabled"},
        }


SPEECH = "ctc", "facebook/wav2vec2-base-960h", "librispeech/train.csv", ("audio",), "text", 8
WORKLOADS = {
    "classification": Workload(
        "classification", "sentence-transformers/all-MiniLM-L6-v2", "stackexchange-en/train.csv", ("text",), "label", 32
    ),
    "instructions": Workload(
        "causal_lm", "distilbert/distilgpt2", "dolly/train.jsonl", ("instruction", "context"), "response", 16
    ),
    "summaries": Workload(
        "seq2seq", "google-t5/t5-small", "scitldr/train.csv", ("text",), "summary", 16, "summarize: "
    ),
    "speech": Workload(*SPEECH),
    "speech-head": Workload(*SPEECH, head_only=True),
}
