"""`generate` and the Trainer's `evaluate`, on batches of like length. jobs.py starts it.

Usage: python bench/inference_peers.py TASK MODEL ROWS.jsonl NEW_TOKENS BATCH. It writes its result to ROWS.json.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

TASK, NAME, FILE = sys.argv[1], sys.argv[2], Path(sys.argv[3])
MOST, BATCH = map(int, sys.argv[4:])


def in_sorted_batches(inputs: list[Any], generate: Callable[[list[Any]], list[str]]) -> list[str]:
    order, found = sorted(range(len(inputs)), key=lambda row: len(inputs[row])), dict[int, str]()
    for some in (order[at : at + BATCH] for at in range(0, len(order), BATCH)):
        found.update(zip(some, generate([inputs[row] for row in some]), strict=True))
    return [found[row] for row in range(len(inputs))]


def texts(rows: list[dict[str, Any]], is_chat: bool) -> list[str]:
    words = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left" if is_chat else "right")
    kind = transformers.AutoModelForCausalLM if is_chat else transformers.AutoModelForSeq2SeqLM
    model, given = kind.from_pretrained(NAME, dtype=torch.float32), [row["text"] for row in rows]

    def generate(ids: list[Any]) -> Any:
        batch = words.pad({"input_ids": ids}, return_tensors="pt")
        new = model.generate(**batch, max_new_tokens=MOST, do_sample=False)[:, batch["input_ids"].shape[1] * is_chat :]
        return words.batch_decode(new, skip_special_tokens=True)

    encoded = words.apply_chat_template(given, add_generation_prompt=True) if is_chat else words(given, truncation=True)
    return in_sorted_batches(encoded["input_ids"], generate)


def transcripts(rows: list[dict[str, Any]]) -> list[str]:
    from samestep.data.readers.media import read_audio

    processor = transformers.AutoProcessor.from_pretrained(NAME)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(NAME, dtype=torch.float32)

    def generate(clips: list[Any]) -> Any:
        batch = processor(clips, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
        new = model.generate(**batch, max_new_tokens=MOST, language="en", task="transcribe")
        return processor.batch_decode(new, skip_special_tokens=True)

    return in_sorted_batches([read_audio(Path(row["text"]), 16_000) for row in rows], generate)


def loss(rows: list[dict[str, Any]]) -> float:
    words = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)
    examples = [words(row["text"], truncation=True) | {"label": model.config.label2id[row["label"]]} for row in rows]
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(folder, per_device_eval_batch_size=BATCH, use_cpu=True)
        trainer = transformers.Trainer(model, settings, processing_class=words)
        return float(trainer.evaluate(sorted(examples, key=lambda each: len(each["input_ids"])))["eval_loss"])


if __name__ == "__main__":
    rows = [json.loads(line) for line in FILE.read_text().splitlines()]
    if TASK == "speech_seq2seq":
        result: Any = transcripts(rows)
    else:
        result = loss(rows) if TASK == "classification" else texts(rows, TASK == "causal_lm")
    FILE.with_suffix(".json").write_text(json.dumps(result))
