"""`samestep predict` beside `generate` on sorted batches, in CPU seconds on one thread, and whether they answer alike.

Usage: python bench/generation.py DATA_FOLDER {answers,summaries} {samestep,generate} [ROWS]

Each is a whole process with an empty cache. The same checksum means the same answers.
"""

import csv
import json
import os
import sys
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

import torch

_MOST, _BATCH = 64, 16


def answers(data: Path, count: int) -> tuple[str, list[dict[str, Any]]]:
    rows = [json.loads(line) for line in (data / "dolly/test.jsonl").read_text("utf-8").splitlines()]
    system = {"role": "system", "content": " ".join(row["context"] for row in rows[-40:])[:900]}
    asked = ({"role": "user", "content": f"{row['instruction']} Be brief."} for row in rows[:count])
    return "HuggingFaceTB/SmolLM2-135M-Instruct", [{"text": [system, question]} for question in asked]


def summaries(data: Path, count: int) -> tuple[str, list[dict[str, Any]]]:
    with (data / "scitldr/test.csv").open(encoding="utf-8", newline="") as file:
        return "google/flan-t5-small", [{"text": f"summarize: {row['text']}"} for row in csv.DictReader(file)][:count]


def by_samestep(name: str, rows: list[dict[str, Any]]) -> list[str]:
    import samestep

    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMESTEP_CACHE"] = f"{folder}/cache"
        Path(folder, "test.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        data = {"test": f"{folder}/test.jsonl", "input": "text", "max_target_length": _MOST}
        task = "seq2seq" if "t5" in name else "causal_lm"
        path = samestep.predict({"task": task, "model": {"name": name}, "data": data, "run": {"dir": f"{folder}/run"}})
        return [json.loads(line)["prediction"] for line in path.read_text("utf-8").splitlines()]


def by_generate(name: str, rows: list[dict[str, Any]]) -> list[str]:
    import transformers

    is_chat, words, found = "t5" not in name, transformers.AutoTokenizer.from_pretrained(name), dict[int, str]()
    kind = transformers.AutoModelForCausalLM if is_chat else transformers.AutoModelForSeq2SeqLM
    model, texts = kind.from_pretrained(name, dtype=torch.float32), [row["text"] for row in rows]
    ids = (words.apply_chat_template(texts, add_generation_prompt=True) if is_chat else words(texts))["input_ids"]
    order = sorted(range(len(ids)), key=lambda row: len(ids[row]))
    for some in (order[at : at + _BATCH] for at in range(0, len(order), _BATCH)):
        side = "left" if is_chat else "right"
        batch = words.pad({"input_ids": [ids[row] for row in some]}, padding_side=side, return_tensors="pt")
        new = model.generate(**batch, max_new_tokens=_MOST, do_sample=False)[:, batch["input_ids"].shape[1] * is_chat :]
        found.update(zip(some, words.batch_decode(new, skip_special_tokens=True), strict=True))
    return [found[row] for row in range(len(rows))]


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, job, way, *count = sys.argv[1:]
    name, rows = {"answers": answers, "summaries": summaries}[job](Path(folder), int(count[0]) if count else 48)
    texts = {"samestep": by_samestep, "generate": by_generate}[way](name, rows)
    print(f"{job} by {way}: {time.process_time():.1f} s, checksum {zlib.crc32(json.dumps(texts).encode()):08x}")
