"""Rows behind common prefixes. Laid end to end, they are longer than the model's positions and than its window."""

import torch

from support import jobs
from support.cases import vector

POSITIONS, WINDOW = 96, 36  # the rows that the check before step 1 takes are all shorter than the window
_SYSTEM = "answer the user, and be brief. "
TEXTS = [
    *jobs.TEXTS,
    ("hi", "me"),
    ("yes sir", "go on"),
    (_SYSTEM + "red cat", "sat"),
    (_SYSTEM + "red cats", "sing here"),
    (_SYSTEM + "here is an example of it: one", "two"),
    (_SYSTEM + "here is an example of it: three", "and then four"),
    ("quite another way to begin a row: a", "b"),
    ("quite another way to begin a row: cc", "dd"),
]


def prefixed(task, family, **changes):
    class Prefixed(jobs.JOBS[task]):
        texts = TEXTS

        def configured(self, family):
            config = super().configured(family)
            text = config.get_text_config()
            small = {"max_position_embeddings": POSITIONS, "sliding_window": WINDOW, "attention_chunk_size": WINDOW}
            for name, value in small.items():
                if vars(text).get(text.attribute_map.get(name, name)):
                    setattr(text, name, value)
            text.update(changes)
            return config

    return Prefixed(family)


def error_of_one_step(job, train):
    """Of `train(settings)`, relative to the step that plain transformers takes on each row alone."""
    expected = job.load("given")
    start = vector(expected)
    job.step(expected)
    settings = job.settings()
    settings["data"] |= {"eval": None, "max_length": POSITIONS - 2}
    train(settings | {"log": {"every": 1}})
    return float(torch.dist(vector(job.load("run/model")), vector(expected)) / torch.dist(vector(expected), start))
