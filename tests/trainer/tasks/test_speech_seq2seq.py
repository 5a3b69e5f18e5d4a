import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

from samestep import Refusal
from samestep.tasks import read_audio
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import predict, train


def test_the_language_and_the_task_start_targets_predictions_and_the_exports_generation(cases):
    case = cases["whisper"]
    config = case.config("options={language: Chinese, task: translate}", "data.max_rows.test=3")
    task = create_task(config)
    first = task.tokenizer.convert_ids_to_tokens(task.dataset("train")[0]["labels"][:3].tolist())
    assert first == ["<|zh|>", "<|translate|>", "<|notimestamps|>"]
    train(config)
    model, processor = case.load("run/model"), transformers.AutoProcessor.from_pretrained("run/model")
    texts = []
    for row in case.eval[:3]:
        audio = read_audio(cases.root / "whisper" / row["audio"], 16000)
        inputs = processor(audio=audio, sampling_rate=16000, return_tensors="pt")
        (ids,) = model.generate(**inputs, max_new_tokens=6, force_unique_generate_call=True)
        assert processor.tokenizer.convert_ids_to_tokens(ids[1:4]) == first
        texts.append(processor.decode(ids, skip_special_tokens=True).strip())
    assert predict(config) == texts


@pytest.mark.parametrize(("language", "said"), [("null", "has to be told which"), ("germn", "Did you mean german")])
def test_the_language_has_to_be_known(cases, language, said):
    with pytest.raises(Refusal, match=said):
        train(cases["whisper"].config(f"options.language={language}"))


def test_a_clip_past_the_window_and_a_text_past_the_limit_are_named(cases):
    for name, samples in ("long.wav", 24000), ("full.wav", 16000):
        tiny.write_audio(name, np.zeros((1, samples)))
    rows = [
        {"audio": "full.wav", "text": "a"},
        {"audio": "long.wav", "text": "a"},
        {"audio": "full.wav", "text": "a" * 70},
    ]
    said = r"(?s)2 bad rows.*rows.csv:3 has a clip of 1.50 s, but the model hears only 1 s.*rows.csv:4 has a text of 74"
    with pytest.raises(Refusal, match=said):
        train(cases["whisper"].config(f"data.train={tiny.write_table('rows.csv', rows)}"))


def test_case_and_punctuation_are_no_errors(cases):
    task = create_task(cases["whisper"].config())
    dataset = task.dataset("eval")
    shouted = [f" {text.upper().replace(' ', ', ')}!" for text in dataset.column("reference")]
    assert task.metrics(shouted, dataset) == {"wer": 0, "cer": 0}


def test_a_multilingual_model_whose_files_name_no_languages_is_refused(cases):
    given = shutil.copytree(cases["whisper"].settings["model"]["name"], "given")
    Path("given/generation_config.json").write_text("{}")
    with pytest.raises(Refusal, match="generation_config.json of given is outdated"):
        train(cases["whisper"].config(f"model={{name: {given}, config: {{vocab_size: 51865}}}}"))


def test_each_row_may_have_its_own_language(cases, monkeypatch):
    case, noise = cases["whisper"], np.random.default_rng(0).normal(0, 0.2, (1, 8000)).astype("float32")
    rows = [{"audio": tiny.write_audio("a.wav", noise), "text": "ab", "locale": name} for name in ("en", "Chinese")]
    file = tiny.write_table("rows.csv", rows)
    config = case.config(f"data={{train: {file}, test: {file}, eval: null}}", "options.language=null", "optim.lr=0")
    model, processor = case.initial(), transformers.AutoProcessor.from_pretrained(case.settings["model"]["name"])
    inputs, losses, texts = processor(audio=noise[0], sampling_rate=16000, return_tensors="pt"), [], []
    for code in "en", "zh":
        processor.tokenizer.set_prefix_tokens(language=code, task="transcribe")
        losses.append(
            model(**inputs, labels=processor.tokenizer("ab", return_tensors="pt").input_ids[:, 1:]).loss.item()
        )
        (ids,) = model.generate(**inputs, language=code, max_new_tokens=6, force_unique_generate_call=True)
        texts.append(processor.decode(ids, skip_special_tokens=True).strip())
    generate, started = transformers.GenerationMixin.generate, []

    def noting(*arguments, **options):
        started.append(options["decoder_input_ids"].tolist())
        return generate(*arguments, **options)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", noting)
    assert train(config)[0].loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert predict(config) == texts
    assert [row[1] for row in started[-1]] == processor.tokenizer.convert_tokens_to_ids(["<|en|>", "<|zh|>"])
