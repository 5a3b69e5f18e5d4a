"""The short runs on the task pages: a stock checkpoint on real rows, on two ranks, scored before and after.

Usage: python bench/tasks.py DATA [RECIPE ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

#: What differs from each recipe. Where a set is small, its validation and test rows are both evaluated on.
RUNS = {
    "embedding": "data.train={data}/scitldr/train.csv data.input=[summary,text] batch.size=128 run.epochs=2 "
    "data.eval=[{data}/scitldr/validation.csv,{data}/scitldr/test.csv]",
    "preference": "data.train={work}/train.jsonl data.eval={work}/validation.jsonl "
    "data.max_rows.train=480 batch.size=16",
    "token_classification": "data.train={data}/wnut17/train.conll data.eval={data}/wnut17/validation.conll "
    "run.epochs=3",
    "image_classification": "data.train={data}/flowers/train.csv "
    "data.eval=[{data}/flowers/validation.csv,{data}/flowers/test.csv] batch.size=16 run.epochs=3",
    "speech_seq2seq": "data.train={data}/fsdd/train.csv data.eval=[{data}/fsdd/validation.csv,{data}/fsdd/test.csv] "
    "data.max_target_length=16 run.epochs=1",
    "vision_lm": "data.train={data}/flowers/train.csv data.input=image data.target=label data.prefix=Flower? "
    "data.eval=[{data}/flowers/validation.csv,{data}/flowers/test.csv] batch.size=8",
}
_COMMON = (
    "data.test=null eval.at_start=true eval.best=null eval.every=100000 wandb.mode=disabled run.dir={work}/{recipe}"
)


def write_pairs(dolly: Path, folder: Path) -> None:
    """Of short rows without a context. The rejected answer is that of the next row of the same category."""
    for name in "train.jsonl", "validation.jsonl":
        rows = [json.loads(line) for line in (dolly / name).read_text("utf-8").split("\n") if line]
        rows = [row for row in rows if not row["context"] and len(row["instruction"] + row["response"]) < 400]
        with (folder / name).open("w") as file:
            for at, row in enumerate(rows):
                other = next(each for each in rows[at + 1 :] + rows if each["category"] == row["category"])
                pair = {"prompt": row["instruction"], "chosen": row["response"], "rejected": other["response"]}
                print(json.dumps(pair), file=file)


def main(data: str, *recipes: str) -> None:
    with tempfile.TemporaryDirectory() as work:
        write_pairs(Path(data, "dolly"), Path(work))
        for recipe in recipes or RUNS:
            words = [w.format(data=data, work=work, recipe=recipe) for w in f"{RUNS[recipe]} {_COMMON}".split()]
            subprocess.run([sys.executable, "-m", "samestep", "train", recipe, "--gpus", "2", *words], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
