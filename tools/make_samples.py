"""Writes the samples that the recipes run on. All of them are generated here, from templates."""

import csv
import itertools
import json
import random
from pathlib import Path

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


def tickets(count):
    """Distinct support messages, each with its team and the thing that it is about."""
    every = [
        {"text": opening + request.format(thing) + closing, "label": team, "thing": thing}
        for team, requests in REQUESTS.items()
        for request, thing, opening, closing in itertools.product(requests, THINGS, OPENINGS, CLOSINGS)
    ]
    return random.Random(0).sample(every, count)


def write(recipe, rows, held_out, suffix="csv"):
    """The last rows become the eval and test files."""
    folder = SAMPLES / recipe
    folder.mkdir(parents=True, exist_ok=True)
    parts = {
        "train": rows[: -2 * held_out],
        "eval": rows[-2 * held_out : -held_out],
        "test": rows[-held_out:],
    }
    for split, part in parts.items():
        with (folder / f"{split}.{suffix}").open("w", encoding="utf-8", newline="") as file:
            if suffix == "jsonl":
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in part)
            else:
                writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(part)


def texts():
    write("classification", [{"label": t["label"], "text": t["text"]} for t in tickets(640)], 80)
    reply = "I have passed your message about the {thing} to our {label} team."
    write("causal_lm", [{"prompt": t["text"], "answer": reply.format(**t)} for t in tickets(224)], 16, "jsonl")


if __name__ == "__main__":
    texts()
