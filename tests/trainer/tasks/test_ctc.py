import json
import unicodedata
from pathlib import Path

import jiwer
import numpy as np
import pytest
import torch
import transformers

from samestep.configs.errors import Refusal
from samestep.data.readers.media import read_audio
from samestep.launch.check import check
from samestep.trainer.run import commands
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.model import create_model
from support import tiny
from support.cases import vector
from support.ranks import evaluate, first_then_long, on_ranks, predict, train

AUGMENTED = "model.config={layerdrop: 0.5, apply_spec_augment: true, mask_time_prob: 0.3}"


def manifest(name, *clips):
    """Each clip is its length in samples and its transcript."""
    rng = np.random.default_rng(0)
    rows = [
        {"audio": tiny.write_audio(f"{name}{at}.wav", rng.normal(0, 0.2, (1, samples))), "text": text}
        for at, (samples, text) in enumerate(clips)
    ]
    return tiny.write_table(f"{name}.csv", rows)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", 8000, 1),
        ("wav", "pcm_s24le", 48000, 6),
        ("flac", "flac", 22050, 2),
        ("mp3", "libmp3lame", 44100, 2),
        ("ogg", "libopus", 48000, 1),
        ("m4a", "aac", 32000, 2),
    ],
)
def test_any_format_rate_and_channels_give_the_same_sound(suffix, codec, rate, channels):
    tone = np.sin(np.arange(rate) * 2 * np.pi * 440 / rate) / 2
    audio = read_audio(Path(tiny.write_audio(f"a.{suffix}", np.tile(tone, (channels, 1)), rate, codec)), 16000)
    assert len(audio) == pytest.approx(16000, rel=0.04)
    assert np.abs(np.fft.rfft(audio[:16000], 16000)).argmax() == 440
    assert audio[2000:14000].std() == pytest.approx(0.5 / 2**0.5, rel=0.05)


@pytest.mark.parametrize("name", first_then_long(["ctc_group_norm", "ctc_unpadded"]))
def test_transcripts_and_error_rates_are_those_of_each_clip_alone(cases, name):
    case = cases[name]
    train(case.config("optim.lr=1e-4", "wandb.mode=offline", "log.samples=true"))
    model, processor = case.load("run/model"), transformers.AutoProcessor.from_pretrained("run/model")
    folder, expected = Path(case.settings["data"]["eval"]).parent, []
    for row in case.eval:
        inputs = processor(audio=read_audio(folder / row["audio"], 16000), sampling_rate=16000, return_tensors="pt")
        expected += processor.batch_decode(model(**inputs).logits.argmax(dim=-1))
    assert predict(case.config(), ranks=3) == expected
    truth, said = [row["text"].upper() for row in case.eval], [" ".join(text.upper().split()) for text in expected]
    scores = evaluate(case.config(), ranks=2)
    assert (scores["wer"], scores["cer"]) == (jiwer.wer(truth, said), jiwer.cer(truth, said))
    (table,) = Path("run/wandb").glob("offline-*/files/media/table/eval/*.json")
    assert json.loads(table.read_text())["data"][0] == [expected[0], truth[0]]


def test_a_korean_vocabulary_grows_and_keeps_its_rows(cases):
    syllables = [chr(0xAC00 + at) for at in range(2100)]
    model = tiny.speech("korean", characters=syllables[:1400])
    texts = ["".join(syllables[at : at + 100]) for at in range(1400, 2100, 100)] + ["가게 개 거기"]
    file = manifest("ko", *((9000, unicodedata.normalize("NFD", text)) for text in texts))
    config = cases["ctc_layer_norm"].config(
        f"model.name={model}", f"data={{train: {file}, eval: {file}}}", "optim.lr=0"
    )
    train(config, ranks=2)
    old, new = (transformers.AutoModelForCTC.from_pretrained(folder).lm_head for folder in (model, "run/model"))
    assert (old.out_features, new.out_features) == (1405, 2105)
    assert torch.equal(new.weight[:1405], old.weight)
    words = transformers.AutoTokenizer.from_pretrained("run/model")
    dataset = create_task(config).dataset("train")
    assert [dataset[at]["labels"].tolist() for at in range(8)] == [words(text).input_ids for text in texts]
    assert words.unk_token_id not in words(" ".join(texts)).input_ids
    with pytest.raises(Refusal, match=r"(?s)ko.csv:2 has .* options.vocabulary=extend"):
        check(
            cases["ctc_layer_norm"].config(f"model.name={model}", f"data.train={file}", "options.vocabulary=keep"), 1, 1
        )


def test_a_rebuilt_vocabulary_has_only_the_data_and_a_model_without_one_gets_one(cases):
    file, bare = manifest("few", (3000, "ab ba"), (3000, "é")), tiny.speech("bare")
    for path in [*Path(bare).glob("*token*"), Path(bare, "vocab.json")]:
        path.unlink()
    for at, setting in enumerate(["options.vocabulary=rebuild", f"model.name={bare}"]):
        train(cases["ctc_layer_norm"].config(setting, f"data={{train: {file}, eval: {file}}}", f"run.dir=run{at}"))
        assert list(json.loads(Path(f"run{at}/model/vocab.json").read_text()))[-4:] == ["a", "b", "|", "é"]
        assert transformers.AutoModelForCTC.from_pretrained(f"run{at}/model").lm_head.out_features == 8


@pytest.mark.parametrize("split", ["train", "eval"])
def test_a_clip_that_cannot_be_aligned_is_named(cases, split):
    file = manifest("short", (4000, "fine"), (1600, "a" * 11))
    with pytest.raises(Refusal, match="short.csv:3 has a clip of 0.10 s, or 20 frames, but CTC needs 21"):
        check(cases["ctc_group_norm"].config(f"data.{split}={file}"), 1, 1)


def test_very_short_and_very_long_clips_train_with_spec_augment(cases):
    file = manifest("mixed", (560, "a"), (4000, "fine"), (600, "b"), (31 * 16000, "long"))
    model = tiny.speech("coarse", conv_stride=[10, 32], conv_kernel=[10, 32])
    reports = train(
        cases["ctc_group_norm"].config(
            AUGMENTED, f"model.name={model}", f"data={{train: {file}, eval: null, test: null}}", "batch.micro=2"
        )
    )
    assert [report.skipped for report in reports] == [False]


def test_layerdrop_leaves_all_ranks_with_the_same_weights(cases):
    from samestep.trainer.run import config_loop

    config = cases["ctc_group_norm"].config(
        AUGMENTED, "batch.micro=3", "run.steps=10", "model.train_only=[.encoder., lm_head]"
    )

    def final_weights(place):
        seen, inner = [], config_loop.train
        config_loop.train = lambda trainer, *rest: seen.append(trainer) or inner(trainer, *rest)
        list(commands.train(config, place))
        return vector(seen[0].model).numpy()

    first, second = on_ranks(2, final_weights)
    assert np.array_equal(first, second)
    assert not np.array_equal(first, vector(cases["ctc_group_norm"].initial()))


def test_a_frozen_encoder_keeps_no_activations(cases):
    task = create_task(cases["ctc_group_norm"].config("model.train_only=[lm_head]"))
    model, example, kept = create_model(task).train(), task.dataset("train")[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda t: t):
        task.loss(model, task.collate([example]))
    assert sum(kept) < 5 * example["frames"] * 32  # the head's input, and what the loss needs
