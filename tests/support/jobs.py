"""For each task: a saved tiny model of a given family, a few rows, and their loss in plain transformers."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from support import tiny
from support.cases import answer_loss, masked_loss, next_token_loss, seeing_rows, with_masks
from support.families import config_of
from support.seeing import SEEING

TEXTS = [
    ("red cat", "sits"),
    ("a blue dog runs", "no"),
    ("one green bird sings here", "and there"),
    ("go", "far away"),
]


class Job:
    layout = "<s> $A </s>"  # of its tokenizer
    options = None
    texts = TEXTS

    def __init__(self, family, own_head=False, dropout=False):
        self.dropout = dropout
        torch.manual_seed(0)
        config = self.configured(family)
        model = self.auto.from_config(config)
        if own_head:  # as T5 1.1 has it, whatever its config says
            head = model.get_output_embeddings()
            head.weight = torch.nn.Parameter(torch.randn_like(head.weight) / 10)
        model.save_pretrained("given")
        self.data = {"max_target_length": 12}
        self.rows = self.prepared(model)

    def configured(self, family):
        return config_of(self.task, family, self.dropout)

    def prepared(self, model):
        self.words = tiny.tokenizer(self.layout)
        self.words.save_pretrained("given")
        return [self.row(at, *texts) for at, texts in enumerate(self.texts)]

    def row(self, at, first, second):
        return {"text": first, "label": second}

    def settings(self, **model):
        file = tiny.write_table("rows.jsonl", self.rows)
        return {
            "task": self.task,
            "options": self.options or {},
            "device": "cpu",
            "model": {"name": "given"} | model,
            "data": {"train": file, "eval": file} | self.data,
            "batch": {"size": len(self.rows)},
            "optim": {"name": "sgd", "lr": self.lr, "clip": None},
            "run": {"dir": "run", "steps": 1},
            "wandb": {"mode": "disabled"},
        }

    def load(self, folder):
        return self.auto.from_pretrained(folder, use_kernels=False)

    def loss(self, model):
        sums, counts = zip(*(self.row_loss(model, **row) for row in self.rows), strict=True)
        return sum(sums) / sum(counts)

    def in_training(self, model):
        return model.train()

    def step(self, model):
        """One of length 1, so that rounding the weights does not hide an error."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.loss(self.in_training(model)).backward()
        self.lr = 1 / torch.nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None]).item()
        torch.optim.SGD(trained, self.lr).step()
        return model.eval()


class CausalLM(Job):
    task, auto, layout = "causal_lm", transformers.AutoModelForCausalLM, "<s> $A"

    def row_loss(self, model, text, label):
        prompt = self.words(text + "\n").input_ids
        return next_token_loss(model, [*prompt, *self.words(label).input_ids[1:], 1], len(prompt))


class Preference(CausalLM):
    task = "preference"

    def configured(self, family):
        return config_of("causal_lm", family, self.dropout)

    def row(self, at, first, second):
        return {"text": first, "chosen": second, "rejected": self.texts[at - 1][1]}

    def row_loss(self, model, text, chosen, rejected):
        def preference(model):
            return CausalLM.row_loss(self, model, text, rejected)[0] - CausalLM.row_loss(self, model, text, chosen)[0]

        if not hasattr(self, "reference"):
            self.reference = self.load("given").requires_grad_(False)
        return -F.logsigmoid(0.1 * (preference(model) - preference(self.reference))), 1


class Seq2Seq(Job):
    task, auto = "seq2seq", transformers.AutoModelForSeq2SeqLM

    def row_loss(self, model, text, label):
        return self.decoded(
            model, self.words(text, return_tensors="pt"), self.words(label, return_tensors="pt").input_ids
        )

    def decoded(self, model, inputs, labels):
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # as DataCollatorForSeq2Seq does
            inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(labels=labels)
        output = model(**inputs, labels=labels)
        if model.config.model_type == "prophetnet":  # whose loss is on more than its logits
            return output.loss * labels.numel(), labels.numel()
        return F.cross_entropy(output.logits[0], labels[0], reduction="sum"), labels.numel()


class Classification(Job):
    task, auto = "classification", transformers.AutoModelForSequenceClassification

    def row(self, at, first, second):
        return {"text": first, "label": "abc"[at % 3]}

    def inputs(self, text):
        return self.words(text, return_tensors="pt")

    def row_loss(self, model, text, label):
        return F.cross_entropy(model(**self.inputs(text)).logits, torch.tensor(["abc".index(label)])), 1


class TokenClassification(Job):
    task, auto = "token_classification", transformers.AutoModelForTokenClassification

    def row(self, at, first, second):
        return {"text": first.split(), "label": ["abc"[len(word) % 3] for word in first.split()]}

    def row_loss(self, model, text, label):
        inputs = self.words(text, is_split_into_words=True, return_tensors="pt")
        logits = model(**inputs).logits[0, [inputs.word_to_tokens(at).start for at in range(len(text))]]
        return F.cross_entropy(logits, torch.tensor(list(map("abc".index, label))), reduction="sum"), len(label)


class MaskedLM(Job):
    task, auto = "masked_lm", transformers.AutoModelForMaskedLM

    def prepared(self, model):
        self.data["target"], self.lr = None, 0
        self.rows = [{"text": text} for text, _ in self.texts]
        tiny.tokenizer(self.layout, mask_token="~").save_pretrained("given")
        self.masks = with_masks(self.settings(), "train")
        return self.rows

    def row_loss(self, model, text):
        return masked_loss(model, self.masks[self.rows.index({"text": text})])


class Embedding(Job):
    task = "embedding"

    def configured(self, family):
        self.auto = transformers.AutoModelForTextEncoding if "t5" in family else transformers.AutoModel
        return super().configured(family)

    def prepared(self, model):
        self.data["input"] = ["text", "label"]
        return super().prepared(model)

    def loss(self, model):
        def embedded(column):
            states = (model(**self.words(row[column], return_tensors="pt")).last_hidden_state for row in self.rows)
            return F.normalize(torch.cat([each.mean(dim=1) for each in states]))

        return F.cross_entropy(20 * embedded("text") @ embedded("label").T, torch.arange(len(self.rows)))


class Listening(Job):
    def clip_rows(self):
        random = np.random.default_rng(0)
        self.clips = {f"{at}.wav": random.normal(0, 0.2, 9000 + 1700 * at).astype("float32") for at in range(4)}
        for name, clip in self.clips.items():
            tiny.write_audio(name, clip[None])
        return [{"text": name, "label": text} for name, text in zip(self.clips, ["AB", "C", "DE", "F"], strict=True)]

    def inputs(self, name):
        return self.extractor(self.clips[name], sampling_rate=16000, return_tensors="pt")


class CTC(Listening):
    task, auto = "ctc", transformers.AutoModelForCTC

    def prepared(self, model):
        self.extractor, self.words = tiny.speech_processor("given", model.config)
        return self.clip_rows()

    def row_loss(self, model, text, label):
        inputs, labels = self.inputs(text), torch.tensor(self.words(label).input_ids)
        scores = model(**inputs).logits[0].double().log_softmax(-1)
        frames = tiny.frames(model, inputs, len(scores))
        return F.ctc_loss(scores, labels, [frames], [len(labels)], reduction="sum") / len(labels), 1


class AudioClassification(Listening, Classification):
    task, auto = "audio_classification", transformers.AutoModelForAudioClassification

    def prepared(self, model):
        self.extractor = tiny.speech_processor("given", model.config)[0]
        if model.config.model_type == "whisper":
            (extractor := type(self.extractor)(chunk_length=1)).save_pretrained("given")
            self.extractor = extractor
        return [self.row(at, row["text"], None) for at, row in enumerate(self.clip_rows())]

    def in_training(self, model):
        return model.eval()  # batch norm keeps its statistics


class SpeechSeq2Seq(Listening, Seq2Seq):
    task, auto, layout = "speech_seq2seq", transformers.AutoModelForSpeechSeq2Seq, "$A </s>"

    def prepared(self, model):
        super().prepared(model)
        kind = transformers.FEATURE_EXTRACTOR_MAPPING.get(type(model.config), transformers.Wav2Vec2FeatureExtractor)
        if not model.config.is_encoder_decoder:  # it is refused
            return self.clip_rows()
        self.opening = "<|notimestamps|>" if model.config.model_type == "whisper" else ""
        self.extractor = kind(chunk_length=1) if self.opening else kind()
        self.words.add_tokens(self.opening, special_tokens=True)
        for part in self.extractor, self.words:
            part.save_pretrained("given")
        return self.clip_rows()

    def in_training(self, model):
        return model.eval()  # batch norm keeps its statistics

    def row_loss(self, model, text, label):
        return self.decoded(model, self.inputs(text), self.words(self.opening + label, return_tensors="pt").input_ids)


class ImageClassification(Classification):
    task, auto = "image_classification", transformers.AutoModelForImageClassification

    def prepared(self, model):
        side = getattr(getattr(model.config, "vision_config", model.config), "image_size", 64)
        height, width = (side, side) if isinstance(side, int) else side
        self.processor = transformers.ViTImageProcessorPil(size={"height": height, "width": width})
        self.processor.save_pretrained("given")
        self.processor = transformers.AutoImageProcessor.from_pretrained("given")
        return [self.row(at, tiny.write_image(f"{at}.png", at), None) for at in range(4)]

    def inputs(self, text):
        return self.processor(Image.open(text), return_tensors="pt")

    def in_training(self, model):
        return model.eval()  # batch norm keeps its statistics


class VisionLM(Job):
    task, auto = "vision_lm", transformers.AutoModelForImageTextToText

    def configured(self, family):
        if family in ("mistral3", "qwen2_vl"):
            pytest.importorskip("torchvision")
        config, self.processor = SEEING[family]()
        return config

    def prepared(self, model):
        self.processor.save_pretrained("given")
        self.processor = transformers.AutoProcessor.from_pretrained(
            "given"
        )  # which resizes with torchvision, if it can
        self.data |= {"input": "messages", "target": None, "max_length": 2048}
        return seeing_rows(Path(), TEXTS)

    def row_loss(self, model, messages):
        return answer_loss(model, self.processor, messages)


_JOBS = CausalLM, Preference, Seq2Seq, Classification, TokenClassification, Embedding, CTC, SpeechSeq2Seq
JOBS = {job.task: job for job in (*_JOBS, ImageClassification, VisionLM, MaskedLM, AudioClassification)}
