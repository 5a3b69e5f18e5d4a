"""One choice of language decides the labels, the start of generation, the adapter and the export."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import first_then_long, predict, train

pytestmark = pytest.mark.usefixtures("untraced")

ROWS = [{"en": "a b c", "de": "d e"}, {"en": "c a", "de": "e f d"}]
PIECES = [f"\u2581{letter}" for letter in "abcdef"]
STILL = {"device": "cpu", "optim": {"lr": 0}, "run": {"dir": "run", "steps": 1}, "wandb": {"mode": "disabled"}}


def nllb():
    codes = ["eng_Latn", "fra_Latn", "deu_Latn"]
    symbols = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *"abcdef", *PIECES, *codes, "<mask>"]
    vocabulary, merges = {s: i for i, s in enumerate(symbols)}, [tuple(piece) for piece in PIECES]
    return transformers.NllbTokenizer(vocab=vocabulary, merges=merges, extra_special_tokens=codes)


def mbart(kind):
    return kind(vocab=[(symbol, 0.0) for symbol in ["<s>", "<pad>", "</s>", "<unk>", *PIECES]])


#: The tokenizer, the config, two languages, and how the model's own docs start generation.
FAMILIES = {
    "nllb": (nllb, transformers.M2M100Config, "fra_Latn", "deu_Latn", "forced_bos_token_id"),
    "mbart": (
        lambda: mbart(transformers.MBartTokenizer),
        transformers.MBartConfig,
        "fr_XX",
        "de_DE",
        "decoder_start_token_id",
    ),
    "mbart50": (
        lambda: mbart(transformers.MBart50Tokenizer),
        transformers.MBartConfig,
        "fr_XX",
        "de_DE",
        "forced_bos_token_id",
    ),
}


def translation(family, *overrides):
    words, kind = FAMILIES[family][0](), FAMILIES[family][1]
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in tiny.BART_SIZES.items()}
    steady = {"dropout": 0, "attention_dropout": 0, "encoder_layerdrop": 0, "decoder_layerdrop": 0}
    config = kind(vocab_size=len(words), d_model=32, init_std=0.5, decoder_start_token_id=2, **sizes, **steady)
    tiny.save("base", transformers.AutoModelForSeq2SeqLM, config, words)
    file = tiny.write_table("rows.jsonl", ROWS)
    data = {"train": file, "test": file, "input": "en", "target": "de", "max_target_length": 6}
    return load(STILL | {"task": "seq2seq", "model": {"name": "base"}, "data": data}, overrides)


@pytest.mark.parametrize("family", first_then_long(FAMILIES))
def test_a_translation_trains_predicts_and_exports_in_the_chosen_languages(family):
    *_, source, target, start = FAMILIES[family]
    config = translation(family, f"options={{source_language: {source}, target_language: {target}}}")
    (report,) = train(config)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("base")
    words = transformers.AutoTokenizer.from_pretrained("base", src_lang=source, tgt_lang=target)
    rows = [words(row["en"], text_target=row["de"], return_tensors="pt") for row in ROWS]
    total = sum(model(**row).loss.item() * row.labels.numel() for row in rows)
    assert report.loss == pytest.approx(total / sum(row.labels.numel() for row in rows), rel=1e-5)

    told = {start: words.convert_tokens_to_ids(target), "max_new_tokens": 6}
    outputs = [model.generate(row.input_ids, **told)[0] for row in rows]
    assert predict(config) == words.batch_decode(outputs, skip_special_tokens=True)
    exported, its_words = (
        kind.from_pretrained("run/model") for kind in (transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer)
    )
    assert its_words("a b c", text_target="d e").labels == rows[0].labels[0].tolist()
    assert exported.generate(**its_words("a b c", return_tensors="pt"), max_new_tokens=6)[0].equal(outputs[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_may_have_its_own_languages(family):
    *_, one, other, start = FAMILIES[family]
    config = translation(family, "options.source_language=from")
    rows = [ROWS[0] | {"from": one, "tgt_lang": other}, ROWS[1] | {"from": other, "tgt_lang": one}]
    tiny.write_table("rows.jsonl", [rows[0] | {"en": f"{one} {rows[0]['en']}</s>"}, rows[1]])
    model, inputs, texts = transformers.AutoModelForSeq2SeqLM.from_pretrained("base"), [], []
    for row in rows:
        words = transformers.AutoTokenizer.from_pretrained("base", src_lang=row["from"], tgt_lang=row["tgt_lang"])
        inputs.append(words(row["en"], text_target=row["de"], return_tensors="pt"))
        told = {start: words.convert_tokens_to_ids(row["tgt_lang"]), "max_new_tokens": 6}
        texts += words.batch_decode(model.generate(inputs[-1].input_ids, **told), skip_special_tokens=True)
    total = sum(model(**row).loss.item() * row.labels.numel() for row in inputs)
    assert train(config)[0].loss == pytest.approx(total / sum(row.labels.numel() for row in inputs), rel=1e-5)
    assert predict(config) == texts
    with pytest.raises(Refusal, match="rows.jsonl:2 has another language in column 'tgt_lang'"):
        train(replace(config, options={"source_language": "from", "target_language": other}))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("{}", "has to be told which.*options.target_language"),
        ("{target_language: deu_Latn}", "has to be told which.*options.source_language"),
        ("{target_language: deu}", r"'deu', which the model does not know. Did you mean deu_Latn"),
    ],
)
def test_a_missing_or_unknown_language_is_refused(options, said):
    with pytest.raises(Refusal, match=said):
        train(translation("nllb", f"options={options}"))


def test_a_marian_model_with_several_targets_gets_its_tag(cases, monkeypatch):
    def first_input(*overrides):
        task = create_task(cases["t5"].config(*overrides))
        task.tokenizer.supported_language_codes = [">>deu<<", ">>fra<<"]
        return task.tokenizer.decode(task.dataset("train")[0]["ids"])

    assert first_input("options.target_language=fra").startswith(">>fra<< ")
    with pytest.raises(Refusal, match="has to be told which.*such as deu"):
        first_input("data.max_length=99")


def test_mms_trains_and_exports_the_adapter_and_the_vocabulary_of_the_language(capsys):
    tiny.speech("base", characters="abc", adapter_attn_dim=4, do_stable_layer_norm=True, feat_extract_norm="layer")
    symbols = {"eng": "abc", "fra": "dcab"}
    nested = {
        code: {s: i for i, s in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *own])}
        for code, own in symbols.items()
    }
    Path("nested.json").write_text(json.dumps(nested))
    transformers.Wav2Vec2CTCTokenizer("nested.json", target_lang="eng").save_pretrained("base")
    own = transformers.Wav2Vec2ForCTC.from_pretrained("base")._get_adapters()
    french = {
        name: torch.randn(9, *p.shape[1:]) if "lm_head" in name else torch.randn_like(p) for name, p in own.items()
    }
    save_file({name: p.detach() for name, p in own.items()}, "base/adapter.eng.safetensors")
    save_file(french, "base/adapter.fra.safetensors")
    samples = np.random.default_rng(0).normal(0, 0.2, 3000).astype("float32")
    file = tiny.write_table("rows.csv", [{"audio": tiny.write_audio("a.wav", samples[None]), "text": "cab d"}])
    settings = STILL | {
        "task": "ctc",
        "model": {"name": "base"},
        "data": {"train": file, "input": "audio", "target": "text"},
    }

    def loss(folder, **language):
        model = transformers.Wav2Vec2ForCTC.from_pretrained(
            folder, ignore_mismatched_sizes=True, ctc_loss_reduction="mean", **language
        )
        processor = transformers.Wav2Vec2Processor.from_pretrained(folder, **language)
        return model(**processor(audio=samples, text="cab d", sampling_rate=16000, return_tensors="pt")).loss.item()

    (report,) = train(load(settings, ["options.language=fra"]))
    losses = [loss("base", target_lang="fra"), loss("run/model"), loss("run/model", target_lang="fra")]
    assert losses == pytest.approx([report.loss] * 3, rel=1e-4)
    assert "languages" not in capsys.readouterr().out
    train(load(settings, ["options.language=fra", "model.lora={rank: 2, merge: false}", "run.dir=lora"]))
    kept = load_file("lora/model/adapter_model.safetensors")
    torch.testing.assert_close({name: kept[f"base_model.model.{name}"] for name in french}, french)
    with pytest.raises(Refusal, match="has 2 languages, and has to be told which"):
        train(load(settings, ["run.dir=unchosen"]))
    with pytest.raises(Refusal, match="'fre', which the model lacks. Did you mean fra"):
        train(load(settings, ["options.language=fre", "run.dir=wrong"]))
