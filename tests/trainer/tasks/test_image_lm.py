import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.vision.image_codes import PretrainedVQ
from support import tiny
from support.cases import Greys
from support.ranks import predict, train


def pictures():
    image = Image.new("RGB", (8, 8), "red")
    image.paste("blue", (0, 0, 4, 4))
    image.save("in.png")
    image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("out.png")


def test_it_learns_an_edit_and_an_answer_with_its_own_codebook(cases):
    pictures()
    rows = [{"text": "flip", "image": "in.png", "label": "out.png"}, {"text": "say", "image": "in.png", "label": "red"}]
    file = tiny.write_table("edits.csv", rows)
    config = cases["image_lm"].config(
        f"data={{train: {file}, eval: {file}, test: {file}}}",
        "options={tokenizer: patches, image_size: 8, patch_size: 4}",
        *("optim={name: adamw, lr: 0.01}", "run.steps=60", "eval.every=60", "wandb.mode=offline", "log.samples=true"),
    )
    train(config)
    assert predict(config, ranks=2) == ["predictions/000000.png", "red"]
    assert np.array_equal(Image.open("run/predictions/000000.png"), Image.open("out.png"))
    (grid,) = Path("run/wandb").glob("offline-*/files/media/images/eval/*.png")
    assert Image.open(grid).size == (3 * 128, 2 * 128)

    # Plain transformers, with the exported codebook.
    model, words = cases["image_lm"].load("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    book, offset = np.load("run/model/codebook.npy"), model.config.image_token_offset
    red, blue = (offset + book[:, 0, 0].tolist().index(colour) for colour in ([255, 0, 0], [0, 0, 255]))
    prompt = [*words("flip<image>").input_ids, blue, red, red, red, *words("</image>\n").input_ids]
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=9)[0, len(prompt) :]
    assert answer.tolist() == [260, red, blue, red, red, 261, 1]


def test_truncation_cuts_text_and_never_an_image(cases):
    pictures()
    rows = [{"text": "x" * 50, "image": ["in.png"] * count, "label": "out.png"} for count in (1, 3)]
    settings = f"data.train={tiny.write_table('long.jsonl', rows)}", "data.max_length=20"
    example = create_task(cases["image_lm"].config(*settings, "data.max_rows.train=1")).dataset("train")[0]
    assert [int((example["ids"] == mark).sum()) for mark in (260, 261)] == [2, 2]
    assert (len(example["ids"]), int((example["labels"] >= 0).sum())) == (19, 7)
    with pytest.raises(Refusal, match="long.jsonl:2 is 6 tokens too long even without its text"):
        create_task(cases["image_lm"].config(*settings)).dataset("train")


def test_each_image_goes_through_the_tokenizer_once(cases, monkeypatch, tmp_path):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    seen, encode = [], Greys.encode
    monkeypatch.setattr(Greys, "encode", lambda self, image: seen.append(image.size) or encode(self, image))
    train(cases["image_lm"].config("run.epochs=2"))
    assert seen.count((2, 2)) == 5


def test_a_pretrained_vq_model_can_be_named(cases):
    from diffusers import VQModel

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = VQModel(**blocks, block_out_channels=[8, 8], norm_num_groups=2, num_vq_embeddings=16)
    model.save_pretrained("pipeline/vqvae")
    pictures()
    codec, image = PretrainedVQ("pipeline", 8), Image.open("in.png")
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
    expected = ((model(pixels).sample[0].permute(1, 2, 0) + 1) * 127.5).clamp(0, 255).detach()
    assert np.abs(np.array(codec.decode(codec.encode(image))) - expected.numpy()).max() < 0.51
    train(cases["image_lm"].config("options={tokenizer: pipeline, image_size: 4}"))
    assert cases["image_lm"].load("run/model").config.vocab_size == 262 + 16


def with_own_codes(*overrides):
    """A Llama whose vocabulary has two markers after its text, and then the codes."""
    (words := tiny.tokenizer("<s> $A")).add_tokens(["<boi>", "<eoi>"], special_tokens=True)
    config = transformers.LlamaConfig(**tiny.IDS | tiny.LAYERS | {"vocab_size": 270, "initializer_range": 0.1})
    tiny.save("own", transformers.AutoModelForCausalLM, config, words)
    for name, codes in ("in.png", [1, 2, 3, 4]), ("out.png", [7, 0, 0, 5]):
        Greys().decode(codes).save(name)
    file = tiny.write_table("rows.csv", [{"image": "in.png", "instruction": "flip it", "answer": "out.png"}])
    settings = {
        "task": "image_lm",
        "device": "cpu",
        "model": {"name": "own", "config": {"image_token_offset": 262}},
        "options": {"tokenizer": "support.cases:Greys", "markers": ["<boi>", "<eoi>"]},
        "data": {
            "train": file,
            "test": file,
            "template": "USER: {image} {instruction}\nASSISTANT: ",
            "target": "answer",
        },
        "optim": {"lr": 0.01},
        "run": {"dir": "run", "steps": 30},
        "wandb": {"mode": "disabled"},
    }
    return words, load(settings, overrides)


def test_a_model_that_has_its_own_codes_and_markers_runs_from_a_config_with_no_token_added():
    words, config = with_own_codes()
    prompt = [*words("USER: <boi>").input_ids, 263, 264, 265, 266, *words("<eoi> flip it\nASSISTANT: ").input_ids[1:]]
    answer = [260, 269, 262, 262, 267, 261, 1]
    model = transformers.AutoModelForCausalLM.from_pretrained("own")
    loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
    assert train(config)[0].loss == pytest.approx(loss.item(), rel=1e-5)
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    assert (exported.config.vocab_size, len(transformers.AutoTokenizer.from_pretrained("run/model"))) == (270, 262)
    assert exported.generate(torch.tensor([prompt]), max_new_tokens=9)[0, len(prompt) :].tolist() == answer
    assert np.array_equal(Image.open(f"run/{predict(config)[0]}"), Image.open("out.png"))


def test_truncation_cuts_the_cell_and_keeps_the_template():
    words, config = with_own_codes("data.max_length=37")
    ids = create_task(config).dataset("train")[0]["ids"].tolist()
    assert words.decode(ids[13:30]) == " flip\nASSISTANT: "


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("options.markers=[<image>, </image>]", "ids 262 to 269, but 262 is the token '<image>'. Set options.markers"),
        ("model.config.image_token_offset=100", "ids 100 to 107, but 100 is the token"),
        ("model.config.image_token_offset=263", "8 codes from there do not fit into the model's 270 tokens"),
        ("options.markers=[<boi>]", "takes two tokens"),
        ("data.template='<boi> {instruction}'", "Write {COLUMN} for an image"),
    ],
)
def test_an_overlap_is_refused(setting, said):
    with pytest.raises(Refusal, match=said):
        train(with_own_codes(setting)[1])


def test_a_second_set_of_codes_is_not_added_in_silence():
    config = with_own_codes()[1]
    task = create_task(dataclasses.replace(config, model=dataclasses.replace(config.model, config={})))
    with pytest.raises(Refusal, match="set model.config.image_token_offset.*model.new_weights"):
        task.dataset("train")
    model = dataclasses.replace(config.model, config={}, new_weights=["image_codes"])
    assert create_task(dataclasses.replace(config, model=model)).offset == task.pretrained_config.vocab_size
