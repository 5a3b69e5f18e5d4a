import pytest
import transformers

from samestep.configs.errors import Failure, Refusal
from samestep.launch.check import check
from samestep.trainer.tasks.text.overlap import overlap
from support import tiny
from support.ranks import evaluate, first_then_long, predict, train

pytestmark = pytest.mark.usefixtures("untraced")


@pytest.mark.parametrize(("name", "beams"), first_then_long([("t5", 1), ("t5", 3), ("bart", 2)]))
def test_generation_is_that_of_each_row_alone_on_any_ranks(cases, name, beams):
    case = cases[name]
    config = case.config(
        f"eval.beams={beams}",
        "data.max_target_length=8",
        "optim={name: adamw, lr: 3e-3}",
        "run.steps=6",
        "eval.every=6",
    )
    train(config)
    model, words = case.load("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    prompts = [words("say: " + row["translation"]["en"], return_tensors="pt") for row in case.eval]
    outputs = [model.generate(**prompt, max_new_tokens=8, num_beams=beams)[0] for prompt in prompts]
    expected = [words.decode(output, skip_special_tokens=True) for output in outputs]
    assert any(expected)
    assert predict(config, ranks=3) == expected
    scores = overlap(expected, [row["translation"]["ro"] for row in case.eval])
    assert evaluate(config, ranks=2).items() >= scores.items()


@pytest.mark.parametrize(
    ("reference", "prediction", "rouge1"),
    [
        ("今日は晴れです", "今日は雨です", 10 / 13),
        ("오늘은 맑습니다", "오늘은 흐립니다", 5 / 7),
        ("今天天气很好", "今天天气不好", 5 / 6),
        ("Über die Brücke, später", "über die Straße später", 3 / 4),
    ],
)
def test_scores_count_every_script(reference, prediction, rouge1):
    assert overlap([reference], [reference]) == pytest.approx(
        dict.fromkeys(["rouge1", "rouge2", "rougeL", "bleu", "chrf"], 1)
    )
    scores = overlap([prediction], [reference])
    assert scores["rouge1"] == pytest.approx(rouge1)
    assert 0 < scores["bleu"] < 1


def test_mt5_in_fp16_is_warned_of_and_stopped_and_bf16_works(cases, capsys):
    model = cases["t5"].load(tiny.t5("mt5", transformers.MT5Config))
    for name, parameter in model.named_parameters():
        parameter.data *= 1000 if "DenseReluDense.wi" in name else 1
    model.save_pretrained("mt5")
    settings = "model.name=mt5", "run.steps=6", "data.eval=null", "optim.lr=1e-6"
    with pytest.raises(Failure, match="precision=bf16"):
        train(cases["t5"].config(*settings, "precision=fp16"))
    assert "mt5 models are known to overflow in fp16" in capsys.readouterr().out
    assert not any(report.skipped for report in train(cases["t5"].config(*settings, "precision=bf16")))


def test_the_report_counts_truncated_inputs_and_targets_apart(cases, capsys):
    config = cases["t5"].config("data.max_length=24", "data.max_target_length=9")
    check(config, 1, 1)
    words, said = transformers.AutoTokenizer.from_pretrained(config.model.name), capsys.readouterr().out
    pairs = [row["translation"] for row in cases["t5"].eval]
    inputs = sum(len(words(f"say: {pair['en']}").input_ids) > 24 for pair in pairs)
    targets = sum(len(words(text_target=pair["ro"]).input_ids) > 9 for pair in pairs)
    assert inputs != targets
    assert f"eval: {inputs} with a truncated input" in said and f"eval: {targets} with a truncated target" in said


def test_a_tokenizer_that_does_not_know_the_language_is_refused(cases, capsys):
    model = tiny.t5("latin")
    transformers.BertTokenizer(
        {word: at for at, word in enumerate(["[PAD]", "[SEP]", "[UNK]", "[CLS]", "[MASK]", "cat"])}
    ).save_pretrained(model)
    with pytest.raises(Refusal, match="of data.train becomes the unknown token.*data.ignore"):
        check(cases["t5"].config(f"model.name={model}"), 1, 1)
    check(cases["t5"].config(f"model.name={model}", "data.ignore=[unknown_tokens]"), 1, 1)
    assert "of data.train becomes the unknown token" in capsys.readouterr().out
