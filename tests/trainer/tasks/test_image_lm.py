from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from samestep.configs.errors import Refusal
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
        *("optim={name: adamw, lr: 0.01}", "run.steps=60", "eval.every=60", "wandb.mode=offline"),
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
