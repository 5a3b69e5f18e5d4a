"""Greedy decoding with its shortcuts, against `generate` on each row alone."""

import functools
import weakref
from dataclasses import replace

import pytest
import torch
import transformers
from transformers.models.t5.modeling_t5 import T5Stack
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from samestep.configs.load import load
from samestep.data.batches import padded_inputs
from samestep.trainer.memory import planner
from samestep.trainer.models import decoding
from samestep.trainer.models.generation import generation_bytes
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step import passes
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.passes import running
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import evaluate, predict, train

SHAPE = tiny.LAYERS | {"vocab_size": 12, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "llama": SHAPE,
    "mistral": SHAPE | {"sliding_window": 5},
    "phi3": SHAPE
    | {"original_max_position_embeddings": 26, "max_position_embeddings": 99, "rope_parameters": LONG_ROPE},
    "gpt2": {"vocab_size": 12, "n_layer": 2, "n_embd": 16, "n_head": 2, "initializer_range": 0.5},
    "t5": {"vocab_size": 12, "num_layers": 2, "d_model": 16, "d_kv": 4, "d_ff": 16, "decoder_start_token_id": 0},
}


@pytest.mark.parametrize("slots", [None, 4, 9])
@pytest.mark.parametrize("family", MODELS)
def test_answers_are_those_of_generate_with_less_work(family, slots, monkeypatch):
    monkeypatch.setattr(passes, "_running", running()._replace(micro=replace(running().micro, slots=slots)))
    monkeypatch.setattr(decoding, "ROOM", 3)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **MODELS[family], pad_token_id=0, bos_token_id=1, eos_token_id=1)
    is_pair, work = config.is_encoder_decoder, []
    model = (transformers.AutoModelForSeq2SeqLM if is_pair else transformers.AutoModelForCausalLM).from_config(config)
    for matrix in (parameter for parameter in model.eval().parameters() if parameter.ndim > 1 and is_pair):
        torch.nn.init.normal_(matrix, std=0.8)
    prompts = [[*range(2, 11), *torch.randint(2, 12, (1 + row % 5,)).tolist()] for row in range(20)]
    settings = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": [1, 3], "min_new_tokens": 2}
    alone = [
        model.generate(torch.tensor([ids]), **settings)[0, 1 if is_pair else len(ids) :].tolist() for ids in prompts
    ]

    inputs = padded_inputs(prompts, 0, left=not is_pair)
    model.get_decoder().get_input_embeddings().register_forward_hook(lambda _, given, __: work.append(given[0].shape))
    found = model.generate(**inputs, **settings, custom_generate=decoding.greedy)
    answers = found[:, 1 if is_pair else inputs["input_ids"].shape[1] :].tolist()
    assert [row[: len(own)] for row, own in zip(answers, alone, strict=True)] == alone
    assert len(set(map(len, alone))) > 1 and work[-1][0] < len(prompts)
    assert is_pair or work[:2] == [(1, 9), (slots or 20, 5)]
    assert max(rows for rows, _ in work) == (slots or 20)
    is_refilled = sum(length == 5 for _, length in work) > -(-20 // (slots or 20))
    assert is_refilled == (bool(slots) and family in ("llama", "gpt2"))


@pytest.mark.parametrize(("ranks", "beams"), [(1, 1), (1, 2), pytest.param(2, 1, marks=pytest.mark.long)])
def test_predictions_keep_the_files_order_when_rows_wait_for_slots(cases, ranks, beams, untraced, monkeypatch):
    case, seen = cases["answers"], set()
    config = case.config(f"eval.beams={beams}", "data.max_target_length=12")
    wanted = predict(case.config(f"eval.beams={beams}", "data.max_target_length=12", "batch.micro=1", "run.dir=alone"))
    monkeypatch.setitem(planner._AMPLE, "cpu", 30)
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.add(running().micro.slots)):
        assert predict(config, ranks) == wanted
    assert ranks > 1 or seen - {None}


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_evaluation_encodes_each_input_once_and_little_padding(cases, name, untraced, monkeypatch):
    case, shapes = cases[name], []
    train(case.config("data.eval=null", "run.steps=1"))

    kind = T5Stack if name == "t5" else WhisperEncoder
    forward = kind.forward

    @functools.wraps(forward)
    def noted(module, *inputs, **options):
        output = forward(module, *inputs, **options)
        if not getattr(module, "is_decoder", False) and len(running().micro.rows) == len(case.eval):
            shapes.append(output.last_hidden_state.shape)
        return output

    monkeypatch.setattr(kind, "forward", noted)
    metrics = evaluate(case.config("run.steps=1", "batch.eval_size=64"))
    model = case.load("run/model").eval()
    assert metrics["loss"] == pytest.approx(case.mean_loss(model, case.eval).item(), rel=1e-5)
    assert sum(shape[0] for shape in shapes) == len(case.eval)
    assert name == "whisper" or len({shape[1] for shape in shapes}) > 1


def test_rows_that_are_held_out_generate_as_other_eval_rows_do(cases):
    sources = open_sources(
        create_task(cases["t5"].config("data.eval=null", "data.holdout=0.2")), Mesh(), ["train", "eval"]
    )
    assert [source.generates for source in sources.values()] == [False, True]


@pytest.mark.parametrize(("length", "new", "slots"), [(200, 16, 8), (30, 100, 8), (30, 16, None)])
def test_keys_and_values_stay_within_their_estimate(length, new, slots, monkeypatch):
    monkeypatch.setattr(passes, "_running", running()._replace(micro=replace(running().micro, slots=slots)))
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SHAPE | {"vocab_size": 40}, pad_token_id=0, eos_token_id=1)
    layers, peaks, update = weakref.WeakSet(), [], decoding._InPlace.update

    def noted(layer, *given, **options):
        layers.add(layer)
        result = update(layer, *given, **options)
        held = {each.untyped_storage() for it in layers for each in (it.keys, it.values, *it._held)}
        peaks.append(sum(each.nbytes() for each in held))
        return result

    monkeypatch.setattr(decoding._InPlace, "update", noted)
    ids = torch.randint(2, 40, (48, length))
    transformers.LlamaForCausalLM(config).eval().generate(ids, max_new_tokens=new, custom_generate=decoding.greedy)
    assert max(peaks) <= generation_bytes(config, slots or 48, length + new, 1)


def test_a_model_without_attention_predicts(untraced):
    config = transformers.MambaConfig(**tiny.IDS, hidden_size=16, num_hidden_layers=2, initializer_range=0.5)
    kind, texts = transformers.AutoModelForCausalLM, tiny.sentences(3, 0)
    model = kind.from_pretrained(name := tiny.save("given", kind, config, tiny.tokenizer()))
    words = transformers.AutoTokenizer.from_pretrained(name)
    data = {"test": tiny.write_table("t.csv", [{"text": text} for text in texts]), "max_target_length": 4}
    wanted = []
    for ids in (words(f"{text}\n", return_tensors="pt").input_ids for text in texts):
        wanted.append(words.decode(model.generate(ids, max_new_tokens=4)[0, ids.shape[1] :], skip_special_tokens=True))
    assert predict(load({"task": "causal_lm", "model": {"name": name}, "data": data, "run": {"dir": "run"}})) == wanted
