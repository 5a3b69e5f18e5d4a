"""Writes the samples that the recipes run on. All of them are generated here, from templates."""

import csv
import io
import itertools
import json
import math
import random
import re
import subprocess
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image, ImageDraw

SAMPLES = Path(__file__).parents[1] / "configs" / "recipes" / "samples"

THINGS = [
    "kettle",
    "desk lamp",
    "backpack",
    "keyboard",
    "bicycle pump",
    "blender",
    "tent",
    "radio",
    "toaster",
]
REQUESTS = {
    "billing": [
        "I was charged twice for the {}.",
        "The invoice for my {} shows the wrong amount.",
        "When will the refund for the {} reach my card?",
        "My discount code was not applied to the {}.",
        "Can I pay for the {} in instalments?",
        "There is a fee on the bill for the {} that I do not recognise.",
    ],
    "delivery": [
        "My {} has still not arrived.",
        "The tracking page for the {} has not changed in a week.",
        "The courier left the {} at the wrong house.",
        "Could you ship the {} to my office instead?",
        "The parcel with my {} was sent back to you.",
        "Which day will the {} get here?",
    ],
    "repair": [
        "The {} stopped working after two days.",
        "There is a crack along the side of the {}.",
        "My new {} makes a loud rattling noise.",
        "A part has come off the {}.",
        "Can the broken {} be fixed under warranty?",
        "The {} gives off a smell of burning.",
    ],
    "account": [
        "I cannot log in to review the {}.",
        "The password reset link expired while I was looking at the {}.",
        "Please change the email address that I used to order the {}.",
        "My profile was locked after I saved the {} to my list.",
        "How do I delete my account now that I have the {}?",
        "The sign-in code never came, so I cannot see my {}.",
    ],
}
OPENINGS = [
    "",
    "Hello. ",
    "Good morning. ",
    "Sorry to bother you. ",
    "This is my second message on this subject. ",
]
CLOSINGS = ["", " Thank you.", " Please help.", " I would be grateful for an answer by the end of the week."]


def tickets(count: int) -> list[dict[str, str]]:
    """Distinct support messages, each with its team and the thing that it is about."""
    every = [
        {"text": opening + request.format(thing) + closing, "label": team, "thing": thing}
        for team, requests in REQUESTS.items()
        for request, thing, opening, closing in itertools.product(requests, THINGS, OPENINGS, CLOSINGS)
    ]
    return random.Random(0).sample(every, count)


def write(recipe: str, rows: list[Any], held_out: int, suffix: str = "csv", prefix: str = "") -> None:
    """The last rows become the eval and test files."""
    folder = SAMPLES / recipe
    folder.mkdir(parents=True, exist_ok=True)
    parts = {
        "train": rows[: -2 * held_out],
        "eval": rows[-2 * held_out : -held_out],
        "test": rows[-held_out:],
    }
    for split, part in parts.items():
        with (folder / f"{prefix}{split}.{suffix}").open("w", encoding="utf-8", newline="") as file:
            if suffix == "jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in part)
            else:
                writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(part)


def texts() -> None:
    write("classification", [{"label": t["label"], "text": t["text"]} for t in tickets(640)], 80)
    masked = "text\nThe invoice for my radio shows the wrong [MASK].\nHello. I cannot reset my [MASK]. Thank you.\n"
    (SAMPLES / "classification/masked.csv").write_text(masked, "utf-8")
    reply = "I have passed your message about the {thing} to our {label} team."
    write("causal_lm", [{"prompt": t["text"], "answer": reply.format(**t)} for t in tickets(224)], 16, "jsonl")
    turns = [[("user", t["text"]), ("assistant", reply.format(**t))] for t in tickets(144)]
    write("chat", [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns], 8, "jsonl")
    write(
        "seq2seq", [{"text": t["text"], "summary": "A {label} request: {thing}.".format(**t)} for t in tickets(352)], 16
    )


def pairs_and_tags() -> None:
    articles = {
        "billing": "Charges, invoices and refunds for your {}",
        "delivery": "Tracking and redirecting the parcel with your {}",
        "repair": "What to do when your {} is faulty",
        "account": "Signing in to see your {}",
    }
    write(
        "embedding",
        [{"question": t["text"], "article": articles[t["label"]].format(t["thing"])} for t in tickets(400)],
        40,
    )
    good, curt = (
        "I am sorry about the {thing}. Our {label} team will write to you today.",
        "Not my problem. Ask {label}.",
    )
    answers = [{"prompt": t["text"], "chosen": good.format(**t), "rejected": curt.format(**t)} for t in tickets(80)]
    write("preference", answers, 8, "jsonl")
    sentences = []
    for ticket in tickets(320):
        before, _, after = (re.findall(r"[\w-]+|\S", part) for part in ticket["text"].partition(ticket["thing"]))
        thing = ticket["thing"].split()
        tags = ["O"] * len(before) + ["B-PRODUCT"] + ["I-PRODUCT"] * len(thing[1:]) + ["O"] * len(after)
        sentences.append({"tokens": before + thing + after, "tags": tags})
    write("token_classification", sentences, 32, "jsonl")


def shapes() -> None:
    """A folder for each shape, and questions about the same pictures."""
    folder, rng = SAMPLES / "shapes", random.Random(0)
    corners = {"triangle": 3, "square": 4, "circle": 40}
    for split, count in {"train": 16, "eval": 4, "test": 2}.items():
        rows = []
        for shape, at in itertools.product(corners, range(count)):
            colour, image = rng.choice(["red", "green", "blue"]), Image.new("RGB", (64, 64), "white")
            bounds = rng.randint(26, 38), rng.randint(26, 38), rng.randint(14, 24)
            ImageDraw.Draw(image).regular_polygon(bounds, corners[shape], rng.randrange(90), colour)
            (folder / split / shape).mkdir(parents=True, exist_ok=True)
            image.save(folder / (name := f"{split}/{shape}/{at:02}.png"), optimize=True)
            turns = [("user", "What is this?"), ("assistant", f"{colour} {shape}")]
            rows.append({"image": name, "messages": [{"role": role, "content": text} for role, text in turns]})
        kept = rows[:: 2 if split == "train" else 3]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in kept))


def speech() -> None:
    """Needs espeak-ng."""
    folder, rng, rows = SAMPLES / "ctc" / "audio", random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for at in range(64):
        text = f"{rng.choice(['order', 'return', 'repair', 'find'])} {rng.choice(['my', 'the'])} {rng.choice(THINGS)}"
        voice = ["-v", rng.choice(["en-us", "en-gb", "en-us+f3"]), "-s", str(rng.randint(130, 180))]
        wav = subprocess.run(["espeak-ng", "--stdout", *voice, text], capture_output=True, check=True).stdout
        with av.open(io.BytesIO(wav), "r") as source, av.open(folder / f"{at:02}.ogg", "w") as target:
            stream = target.add_stream("libopus", rate=16000, layout="mono", bit_rate=24000)
            for frame in [*source.decode(audio=0), None]:
                target.mux(stream.encode(frame))
        rows.append({"audio": f"audio/{at:02}.ogg", "text": text})
    write("ctc", rows, 8)
    write("ctc", [{"audio": row["audio"], "label": row["text"].split()[0]} for row in rows], 8, prefix="commands-")


def edits() -> None:
    folder, rng, rows = SAMPLES / "image_lm" / "images", random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    colours = ["red", "green", "blue"]
    for colour, x, y in itertools.product(colours, range(3), range(3)):
        image = Image.new("RGB", (16, 16), "white")
        image.paste(colour, (4 * x, 4 * y, 4 * x + 8, 4 * y + 8))
        image.save(folder / f"{colour}-{x}{y}.png")
        here = {"image": f"images/{colour}-{x}{y}.png"}
        rows += [{"instruction": f"Paint it {new}.", **here, "answer": f"images/{new}-{x}{y}.png"} for new in colours]
        rows.append({"instruction": "Mirror it.", **here, "answer": f"images/{colour}-{2 - x}{y}.png"})
        rows.append({"instruction": "Name its colour.", **here, "answer": f"It is {colour}."})
    write("image_lm", rng.sample(rows, len(rows)), 8)


def videos() -> None:
    """A disc that grows as a tone gets louder."""
    folder, rng = SAMPLES / "audio_visual" / "videos", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for at in range(12):
        loudness, colour, (x, y) = rng.random(102), rng.integers(100, 256, 3), rng.integers(20, 44, 2)
        tone = np.repeat(loudness, 640) ** 2 * np.sin(np.arange(102 * 640) * rng.uniform(0.1, 0.4)) / 2
        with av.open(folder / f"{at:02}.mp4", "w") as file:
            picture = file.add_stream("mpeg4", rate=25, width=64, height=64, bit_rate=30000)
            sound = file.add_stream("aac", rate=16000, layout="mono", bit_rate=24000)
            for level in loudness:
                disc = np.hypot(*(np.indices((64, 64)) - [[[y]], [[x]]])) < 4 + 14 * level
                file.mux(picture.encode(av.VideoFrame.from_ndarray((disc[..., None] * colour).astype(np.uint8))))
            samples = av.AudioFrame.from_ndarray(tone[None].astype(np.float32), format="fltp", layout="mono")
            samples.sample_rate, samples.pts = 16000, 0
            file.mux([*sound.encode(samples), *sound.encode(None), *picture.encode(None)])
    write("audio_visual", [{"video": f"videos/{at:02}.mp4"} for at in range(12)], 2)


def spirals() -> None:
    rng, rows = random.Random(0), []
    for _ in range(1200):
        arm, turn = rng.randrange(3), rng.uniform(0.2, 1)
        angle = 4 * turn + arm * math.tau / 3 + rng.gauss(0, 0.2)
        rows.append({"x": round(turn * math.cos(angle), 3), "y": round(turn * math.sin(angle), 3), "label": arm})
    write("own_task", rows, 100)


if __name__ == "__main__":
    for make in texts, pairs_and_tags, shapes, speech, edits, videos, spirals:
        make()
