"""For each task a tiny model, data, and the reference: plain PyTorch, each example run alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch.utils.data import DistributedSampler

from samestep.configs.load import dump, load
from samestep.data.generators import Purpose, reseed
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.model import create_model
from support import tiny

TRAIN, EVAL, BATCH = 14, 11, 12  # so the second step is a short one


@dataclass
class Case:
    settings: dict
    train: list
    eval: list
    load: Callable  # folder -> model
    loss: Callable  # model, row -> (sum, count)
    group: int = 1
    lr: float = 0.2
    step_loss: Callable | None = None  # model, rows -> the loss of them all at once, for one that couples them

    def config(self, *overrides):
        plain = {
            "device": "cpu",
            "batch": {"size": BATCH * self.group},
            "optim": {"name": "sgd", "lr": self.lr, "clip": None, "schedule": "constant"},
            "run": {"dir": "run", "epochs": 1},
            "log": {"every": 1},
            "wandb": {"mode": "disabled"},
        }
        return load(plain | self.settings, overrides)

    def file(self, *overrides):
        Path("my.yaml").write_text(dump(self.config(*overrides)))
        return "my.yaml"

    def initial(self):
        return self.load(self.settings["model"]["name"])

    @functools.cached_property
    def reference(self):
        """The model after one epoch, each step's loss, and the eval loss."""
        model, losses = self.initial().eval(), []
        order = list(DistributedSampler(self.train, num_replicas=1, rank=0, seed=0))
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr)
        for start in range(0, len(order), BATCH):
            optimizer.zero_grad()
            loss = self.mean_loss(model, [self.train[row] for row in order[start : start + BATCH]])
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return model, losses, self.mean_loss(model, self.eval).item()

    def mean_loss(self, model, rows):
        if self.step_loss:
            return self.step_loss(model, rows)
        sums, counts = zip(*(self.loss(model, row) for row in rows), strict=True)
        return sum(sums) / sum(counts)

    def error(self, folder="run/model", expected=None):
        """How far the exported model's update is from the expected one, relative to it."""
        expected = self.reference[0] if expected is None else expected
        start, want, got = (vector(model) for model in (self.initial(), expected, self.load(folder)))
        return ((got - want).norm() / (want - start).norm()).item()


def assert_is_reference(case, reports):
    _, losses, eval_loss = case.reference
    assert case.error() < 1e-5
    assert [report.loss for report in reports] == pytest.approx(losses, rel=1e-5)
    assert reports[-1].scores["loss"] == pytest.approx(eval_loss, rel=1e-5)
    assert reports[-1].scores["count"] == EVAL * case.group


def vector(model):
    return torch.cat([p.detach().double().flatten() for _, p in sorted(model.named_parameters())])


def next_token_loss(model, ids, first):
    """The sum over the tokens from position `first` on."""
    ids = torch.tensor(ids)
    return F.cross_entropy(model(ids[None]).logits[0, first - 1 : -1], ids[first:], reduction="sum"), len(ids) - first


class Cases:
    def __init__(self, root):
        self.root = root

    @functools.cache  # noqa: B019
    def __getitem__(self, name):
        folder = self.root / name
        folder.mkdir(exist_ok=True)
        return CASES[name](folder)


def table_case(folder, task, model, rows, data, load_model, loss, suffix="csv", lr=0.2, **settings):
    parts = {"train": rows[:TRAIN], "eval": rows[TRAIN:], "test": rows[TRAIN:]}
    files = {split: tiny.write_table(folder / f"{split}.{suffix}", part) for split, part in parts.items()}
    settings |= {"task": task, "model": {"name": model}, "data": files | data}
    return Case(settings, parts["train"], parts["eval"], load_model, loss, lr=lr)


def pairs():
    return zip(tiny.sentences(TRAIN + EVAL, 1), tiny.sentences(TRAIN + EVAL, 2, longest=6), strict=True)


def classification(folder):
    model = tiny.bert(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"text": text, "label": "abc"[at % 3]} for at, (text, _) in enumerate(pairs())]

    def loss(model, row):
        label = torch.tensor(["abc".index(row["label"])])
        return F.cross_entropy(model(**words(row["text"], return_tensors="pt")).logits, label), 1

    kind = transformers.AutoModelForSequenceClassification
    return table_case(folder, "classification", model, rows, {}, kind.from_pretrained, loss)


def pair_regression(folder):
    model = tiny.bert(folder / "model", labels=["score"])
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"a": a, "b": b, "label": at / 40} for at, (a, b) in enumerate(pairs())]

    def loss(model, row):
        return (model(**words(row["a"], row["b"], return_tensors="pt")).logits[0, 0] - row["label"]) ** 2, 1

    kind = transformers.AutoModelForSequenceClassification
    return table_case(folder, "classification", model, rows, {"input": ["a", "b"]}, kind.from_pretrained, loss)


def answers(folder, make=tiny.gpt2):
    model = make(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"text": prompt, "label": answer} for prompt, answer in pairs()]

    def loss(model, row):
        prompt = words(row["text"] + "\n").input_ids
        answer = words(row["label"], add_special_tokens=False).input_ids
        return next_token_loss(model, [*prompt, *answer, words.eos_token_id], len(prompt))

    kind = transformers.AutoModelForCausalLM
    return table_case(folder, "causal_lm", model, rows, {"max_target_length": 6}, kind.from_pretrained, loss)


def plain_text(folder, make=tiny.llama):
    model = make(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows, data = [{"text": text} for text, _ in pairs()], {"target": None, "max_target_length": 6}

    def loss(model, row):
        return next_token_loss(model, [*words(row["text"]).input_ids, words.eos_token_id], 1)

    return table_case(folder, "causal_lm", model, rows, data, transformers.AutoModelForCausalLM.from_pretrained, loss)


def chat(folder):
    model = tiny.llama(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model, add_bos_token=False)
    turns = [[("user", a), ("assistant", b)] * (1 + at % 2) for at, (a, b) in enumerate(pairs())]
    rows = [{"messages": [{"role": role, "content": text} for role, text in talk]} for talk in turns]

    def loss(model, row):
        ids, labels = [], []
        for message in row["messages"]:
            parts = f"<s>{message['role']}\n", f"{message['content']}</s>", "\n"
            for part, learn in zip(parts, (False, message["role"] == "assistant", False), strict=True):
                ids += (new := words(part, add_special_tokens=False).input_ids)
                labels += new if learn else [-100] * len(new)
        logits, labels = model(torch.tensor([ids])).logits[0, :-1], torch.tensor(labels[1:])
        return F.cross_entropy(logits, labels, reduction="sum"), int((labels >= 0).sum())

    data, kind = (
        {"input": "messages", "target": None, "max_target_length": 6},
        transformers.AutoModelForCausalLM,
    )
    return table_case(folder, "causal_lm", model, rows, data, kind.from_pretrained, loss, "jsonl")


def seq2seq(folder, make):
    pytest.importorskip("rouge_score")
    model = make(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"translation": {"en": a, "ro": b[:10].strip()}} for a, b in pairs()]
    data = {"input": "translation.en", "target": "translation.ro", "prefix": "say: ", "max_target_length": 12}

    def loss(model, row):
        inputs = words("say: " + row["translation"]["en"], text_target=row["translation"]["ro"], return_tensors="pt")
        return F.cross_entropy(model(**inputs).logits[0], inputs.labels[0], reduction="sum"), inputs.labels.shape[1]

    kind = transformers.AutoModelForSeq2SeqLM
    return table_case(folder, "seq2seq", model, rows, data, kind.from_pretrained, loss, "jsonl", lr=0.05)


def ctc(folder, **settings):
    pytest.importorskip("jiwer")
    model = tiny.speech(folder / "model", **settings)
    processor, rng = transformers.Wav2Vec2Processor.from_pretrained(model), np.random.default_rng(0)
    texts = tiny.sentences(TRAIN + EVAL, 3, longest=3)
    clips = {f"{at}.wav": rng.normal(0.1, 0.2, rng.integers(2400, 4800)).astype("float32") for at in range(len(texts))}
    for name, clip in clips.items():
        tiny.write_audio(folder / name, clip[None])
    rows = [{"audio": name, "text": text} for name, text in zip(clips, texts, strict=True)]

    def loss(model, row):
        inputs = processor(
            audio=clips[row["audio"]], text=row["text"].upper(), sampling_rate=16000, return_tensors="pt"
        )
        # The model runs in fp32. In fp32 too, CTC's own rounding would be as large as the tolerance.
        scores, labels = model(inputs.input_values).logits[0].double().log_softmax(dim=-1), inputs.labels[0]
        return F.ctc_loss(scores, labels, [len(scores)], [len(labels)], reduction="sum") / len(labels), 1

    data = {"input": "audio", "target": "text"}
    return table_case(folder, "ctc", model, rows, data, transformers.AutoModelForCTC.from_pretrained, loss, lr=0.02)


class Greys:
    """A user's visual tokenizer: four pixels of eight greys."""

    vocab_size, length = 8, 4

    def encode(self, image):
        return (np.array(image.convert("L").resize((2, 2))).flatten() // 32).tolist()

    def decode(self, codes):
        return Image.fromarray(np.array(codes, np.uint8).reshape(2, 2) * 32).convert("RGB")


def image_lm(folder):
    model, rng = tiny.gpt2(folder / "model"), np.random.default_rng(0)
    codes = {f"{at}.png": rng.integers(0, 8, 4).tolist() for at in range(5)}
    for name, pixels in codes.items():
        Greys().decode(pixels).save(folder / name)
    rows = [
        {"text": a, "image": f"{at % 5}.png" if at % 4 else "", "label": f"{at * 2 % 5}.png" if at % 3 else b}
        for at, (a, b) in enumerate(pairs())
    ]
    words = transformers.AutoTokenizer.from_pretrained(model)

    def ids(cell):  # 260 text tokens, then the two marks, then the codes
        return [260, *(262 + code for code in codes[cell]), 261] if cell in codes else words(cell).input_ids

    def loss(model, row):
        prompt = ids(row["text"]) + ids(row["image"]) + ids("\n")
        return next_token_loss(model, [*prompt, *ids(row["label"]), 1], len(prompt))

    data, kind = {"input": ["text", "image"], "max_target_length": 6}, transformers.AutoModelForCausalLM
    options = {"tokenizer": "support.cases:Greys"}
    case = table_case(folder, "image_lm", model, rows, data, kind.from_pretrained, loss, options=options)
    case.initial = lambda: create_model(create_task(case.config()))  # with its new embeddings
    return case


def audio_visual(folder):
    files = {}
    for split, lengths in {"train": [32, 20, 23], "eval": [25, 31]}.items():  # 14 and 11 groups
        videos = [tiny.write_video(folder / f"{split}{count}.mkv", count, seed=count) for count in lengths]
        files[split] = tiny.write_table(folder / f"{split}.csv", [{"video": video} for video in videos])
    settings = {"task": "audio_visual", "data": files | {"test": files["eval"], "input": "video"}}
    task = create_task(load(settings))

    def groups(split):
        dataset, found = task.dataset(split), []
        for group in range(len(dataset) // 5):
            rows = [(reseed(0, Purpose.EXAMPLE, 0, group), dataset[5 * group + at])[1] for at in range(5)]
            found.append({name: torch.tensor(np.stack([row[name] for row in rows])) for name in rows[0]})
        return found

    def loss(model, group):
        frames = group["frame"].permute(0, 3, 1, 2) / 127.5 - 1
        logits = torch.cat([model(frames, group["audio"]), model(frames, group["shifted"])])
        return F.binary_cross_entropy_with_logits(logits, torch.tensor([1.0, 0.0]), reduction="sum"), 2

    case = Case(settings, groups("train"), groups("eval"), lambda folder: task.load(Path(folder)), loss, group=5)
    case.initial = lambda: create_model(task)
    return case


def weighted_classes(folder):
    case = classification(folder)
    words = transformers.AutoTokenizer.from_pretrained(folder / "model")

    def loss(model, rows):
        logits = model(**words([row["text"] for row in rows], padding=True, return_tensors="pt")).logits
        labels = torch.tensor(["abc".index(row["label"]) for row in rows])
        return F.cross_entropy(logits, labels, weight=torch.tensor([0.3, 1, 7.7]))

    return replace(case, settings=case.settings | {"options": {"class_weights": {"a": 0.3, "c": 7.7}}}, step_loss=loss)


def multi_label(folder):
    model = tiny.bert(folder / "model")
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"text": text, "label": [*["a", "bc", "", "ac"][at % 4]]} for at, (text, _) in enumerate(pairs())]

    def loss(model, row):
        wanted = torch.tensor([[float(name in row["label"]) for name in "abc"]])
        return F.binary_cross_entropy_with_logits(model(**words(row["text"], return_tensors="pt")).logits, wanted), 1

    kind = transformers.AutoModelForSequenceClassification
    return table_case(folder, "classification", model, rows, {}, kind.from_pretrained, loss, "jsonl")


def balanced_experts(folder):
    """transformers' own loss, with the whole step in one pass. What is logged as the loss leaves the balancing out."""
    case = plain_text(folder, tiny.mixtral)
    words = transformers.AutoTokenizer.from_pretrained(folder / "model")

    def loss(model, rows):
        inputs = words([row["text"] + "</s>" for row in rows], padding=True, return_tensors="pt")
        output = model(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100))
        return output.loss - 0.5 * output.aux_loss.detach()

    return replace(case, step_loss=loss)


def embedding(folder):
    model = tiny.bert(folder / "model", head=False)
    words = transformers.AutoTokenizer.from_pretrained(model)
    texts = enumerate(zip(pairs(), tiny.sentences(TRAIN + EVAL, 4), strict=True))
    rows = [{"a": f"{a} {at}", "b": f"{at} {b}", "c": f"{c}{at}" if at % 3 else ""} for at, ((a, b), c) in texts]

    def loss(model, rows):
        def embedded(texts):
            states = (model(**words(text, return_tensors="pt")).last_hidden_state for text in texts if text)
            return F.normalize(torch.cat([each.mean(dim=1) for each in states]))

        anchors, others = embedded(row["a"] for row in rows), embedded(row[name] for name in "bc" for row in rows)
        return F.cross_entropy(20 * anchors @ others.T, torch.arange(len(rows)))

    data, kind = {"input": ["a", "b", "c"]}, transformers.AutoModel
    return replace(table_case(folder, "embedding", model, rows, data, kind.from_pretrained, None), step_loss=loss)


def preference(folder):
    model = tiny.llama(folder / "model")
    words, kind = transformers.AutoTokenizer.from_pretrained(model), transformers.AutoModelForCausalLM
    reference, worse = kind.from_pretrained(model).requires_grad_(False), tiny.sentences(TRAIN + EVAL, 5, longest=4)
    rows = [{"text": a, "chosen": b, "rejected": c + "!"} for (a, b), c in zip(pairs(), worse, strict=True)]

    def loss(model, row):
        def gain(answer):
            prompt = words(row["text"] + "\n").input_ids
            ids = [*prompt, *words(answer, add_special_tokens=False).input_ids, 1]
            return next_token_loss(reference, ids, len(prompt))[0] - next_token_loss(model, ids, len(prompt))[0]

        return -F.logsigmoid(0.1 * (gain(row["chosen"]) - gain(row["rejected"]))), 1

    return table_case(folder, "preference", model, rows, {"max_target_length": 6}, kind.from_pretrained, loss, lr=0.05)


def token_classification(folder):
    model, names = tiny.tagger(folder / "model"), ["O", "B-X", "I-X"]
    words = transformers.AutoTokenizer.from_pretrained(model)
    rows = [{"text": text.split(), "label": [names[len(word) % 3] for word in text.split()]} for text, _ in pairs()]

    def loss(model, row):
        inputs = words(row["text"], is_split_into_words=True, return_tensors="pt")
        firsts = [inputs.word_to_tokens(at).start for at in range(len(row["text"]))]
        tags = torch.tensor([names.index(tag) for tag in row["label"]])
        return F.cross_entropy(model(**inputs).logits[0, firsts], tags, reduction="sum"), len(tags)

    kind = transformers.AutoModelForTokenClassification
    return table_case(folder, "token_classification", model, rows, {}, kind.from_pretrained, loss, "jsonl")


def image_classification(folder):
    model = tiny.regnet(folder / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    rows = [{"text": tiny.write_image(folder / f"{at}.png", at), "label": "abc"[at % 3]} for at in range(TRAIN + EVAL)]

    def loss(model, row):
        label = torch.tensor(["abc".index(row["label"])])
        return model(**processor(Image.open(row["text"]), return_tensors="pt"), labels=label).loss, 1

    kind = transformers.AutoModelForImageClassification
    return table_case(folder, "image_classification", model, rows, {}, kind.from_pretrained, loss)


def whisper(folder):
    pytest.importorskip("jiwer")
    model, rng = tiny.whisper(folder / "model"), np.random.default_rng(0)
    processor = transformers.WhisperProcessor.from_pretrained(model, language="de", task="transcribe")
    texts = tiny.sentences(TRAIN + EVAL, 3, longest=4)
    clips = {f"{at}.wav": rng.normal(0, 0.2, rng.integers(4000, 16000)).astype("float32") for at in range(len(texts))}
    for name, clip in clips.items():
        tiny.write_audio(folder / name, clip[None])
    rows = [{"audio": name, "text": text} for name, text in zip(clips, texts, strict=True)]

    def loss(model, row):
        inputs = processor(audio=clips[row["audio"]], text=row["text"], sampling_rate=16000, return_tensors="pt")
        labels = inputs.labels[:, 1:]  # the model puts the first token in again
        return model(inputs.input_features, labels=labels).loss * labels.numel(), labels.numel()

    data, kind = {"input": "audio", "target": "text", "max_target_length": 6}, transformers.AutoModelForSpeechSeq2Seq
    return table_case(
        folder, "speech_seq2seq", model, rows, data, kind.from_pretrained, loss, options={"language": "de"}
    )


def answer_loss(model, processor, messages):
    """Of a conversation's last answer, by the processor's own template. What follows its end token is not learnt."""
    settings = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    asked = processor.apply_chat_template(messages[:-1], add_generation_prompt=True, **settings).input_ids.shape[1]
    inputs = processor.apply_chat_template(messages, **settings)
    wanted = inputs.input_ids[0, asked:-1]
    return F.cross_entropy(model(**inputs).logits[0, asked - 1 : -2], wanted, reduction="sum"), len(wanted)


def seeing_rows(folder, texts):
    """With no image, one, or two."""
    rows = []
    for at, (question, answer) in enumerate(texts):
        shown = [{"type": "image", "path": tiny.write_image(folder / f"{at}-{n}.png", at + n)} for n in range(at % 3)]
        parts = [*shown, {"type": "text", "text": question}], [{"type": "text", "text": answer}]
        rows.append(
            {"messages": [{"role": r, "content": c} for r, c in zip(["user", "assistant"], parts, strict=True)]}
        )
    return rows


def vision_lm(folder):
    model = tiny.llava(folder / "model")
    processor, kind = transformers.AutoProcessor.from_pretrained(model), transformers.AutoModelForImageTextToText
    rows, data = seeing_rows(folder, pairs()), {"input": "messages", "target": None, "max_target_length": 6}

    def loss(model, row):
        return answer_loss(model, processor, row["messages"])

    return table_case(folder, "vision_lm", model, rows, data, kind.from_pretrained, loss, "jsonl")


def with_masks(settings, split):
    """The rows as task masked_lm masks them in the first epoch. tests/trainer/tasks/test_masked_lm.py checks that."""
    dataset = create_task(load(settings)).dataset(split)
    return [(reseed(0, Purpose.EXAMPLE, 0, row), dataset[row])[1] for row in range(len(dataset))]


def masked_loss(model, masked):
    ids, labels = (torch.tensor(masked[name]).long()[None] for name in ("ids", "labels"))
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, : ids.shape[1]]
    return F.cross_entropy(logits, labels[0], reduction="sum"), int((labels != -100).sum())


def masked_lm(folder):
    class Masked(dict):
        """A row of the file, with its masks beside it."""

    rows, kind = [Masked(text=text) for text, _ in pairs()], transformers.AutoModelForMaskedLM
    model, loss = tiny.masked_bert(folder / "model"), lambda model, row: masked_loss(model, row.masks)
    case = table_case(folder, "masked_lm", model, rows, {"target": None}, kind.from_pretrained, loss)
    for row, masks in zip(rows, with_masks(case.settings, "train") + with_masks(case.settings, "eval"), strict=True):
        row.masks = masks
    return case


def audio_classification(folder):
    kind, random = transformers.AutoModelForAudioClassification, np.random.default_rng(0)
    config = transformers.AutoConfig.from_pretrained(tiny.speech(folder / "ctc"), id2label=dict(enumerate("abc")))
    model = tiny.save(folder / "model", kind, config, extractor := transformers.Wav2Vec2FeatureExtractor())
    clips = {f"{at}.wav": random.normal(0, 0.2, 1000 + 370 * (at % 7)).astype("float32") for at in range(TRAIN + EVAL)}
    for name, clip in clips.items():
        tiny.write_audio(folder / name, clip[None])
    rows = [{"audio": name, "label": "abc"[at % 3]} for at, name in enumerate(clips)]

    def loss(model, row):
        inputs = extractor(clips[row["audio"]], sampling_rate=16000, return_tensors="pt")
        return model(**inputs, labels=torch.tensor(["abc".index(row["label"])])).loss, 1

    return table_case(folder, "audio_classification", model, rows, {"input": "audio"}, kind.from_pretrained, loss)


CASES = {
    "classification": classification,
    "pair_regression": pair_regression,
    "answers": answers,
    "capped_logits": functools.partial(answers, make=tiny.gemma2),
    "plain_text": plain_text,
    "chat": chat,
    "t5": functools.partial(seq2seq, make=tiny.t5),
    "bart": functools.partial(seq2seq, make=tiny.bart),
    "ctc_group_norm": functools.partial(ctc, feat_extract_norm="group"),
    "ctc_layer_norm": functools.partial(ctc, feat_extract_norm="layer", do_stable_layer_norm=True),
    "ctc_unpadded": functools.partial(ctc, kind=transformers.Data2VecAudioConfig, num_conv_pos_embeddings=2),
    "image_lm": image_lm,
    "audio_visual": audio_visual,
    "weighted_classes": weighted_classes,
    "multi_label": multi_label,
    "balanced_experts": balanced_experts,
    "embedding": embedding,
    "preference": preference,
    "token_classification": token_classification,
    "image_classification": image_classification,
    "masked_lm": masked_lm,
    "audio_classification": audio_classification,
    "whisper": whisper,
    "vision_lm": vision_lm,
}
