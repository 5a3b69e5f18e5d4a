import json
import shlex
from operator import attrgetter
from pathlib import Path

import pytest

from samestep.configs import familiar
from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.launch.convert import convert
from support import tiny
from support.ranks import predict, run_main, train

LAPTOP = """python examples/seq2seq/run_seq2seq.py --model_name_or_path {model} --do_train --do_eval \\
    --task summarization --train_file train.json --validation_file val.json --output_dir out \\
    --overwrite_output_dir --per_device_train_batch_size=4 --per_device_eval_batch_size=4 \\
    --predict_with_generate --max_train_samples 10 --max_val_samples 3 --no_cuda"""
LARGE = """deepspeed --num_gpus=1 run_glue.py --model_name_or_path {model} --do_train --do_eval --do_predict \\
    --max_seq_length 512 --per_device_train_batch_size 2 --gradient_accumulation_steps 4 --learning_rate 2e-5 \\
    --num_train_epochs 1 --warmup_steps 1 --output_dir out --train_file a.csv --validation_file b.csv \\
    --test_file c.csv --fp16 --fp16_opt_level O1 --deepspeed ds.json"""
ZERO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2, "min_loss_scale": 1},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["total_num_steps", "warmup_min_lr", "warmup_max_lr", "warmup_num_steps"], "auto"),
    },
    "zero_optimization": {"stage": 2, "allgather_bucket_size": 6e7, "reduce_bucket_size": 6e7, "cpu_offload": True},
    **dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping", "train_batch_size"], "auto"),
}


def converted(command):
    Path("my.yaml").write_text(text := convert([command]))
    return load("my.yaml", ["wandb.mode=disabled"]), text


def assert_has(config, **expected):
    assert {key: attrgetter(key.replace("__", "."))(config) for key in expected} == expected


@pytest.mark.long
def test_the_laptop_case_converts_and_trains(cases, capsys):
    rows = [{"article": text, "gist": text[:5]} for text in tiny.sentences(12, 0)]
    for name in "train.json", "val.json":
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    words = shlex.split(LAPTOP.format(model=cases["t5"].settings["model"]["name"]).replace("\\\n", ""))
    assert run_main("convert", *words) == 0
    Path("my.yaml").write_text(text := capsys.readouterr().out)
    config = load("my.yaml", ["wandb.mode=disabled"])
    assert_has(config, task="seq2seq", device="cpu", batch__size=4, data__input="article", data__target="gist")
    assert all(flag in text for flag in ("--overwrite_output_dir", "--predict_with_generate", "--do_eval"))
    assert run_main("check", "my.yaml") == 0
    reports = train(config)
    assert (len(reports), reports[-1].scores["count"], Path("out/model").is_dir()) == (9, 3, True)


@pytest.mark.long
def test_the_large_model_case_converts_and_trains(cases):
    case = cases["classification"]
    for name in "a.csv", "b.csv", "c.csv":
        tiny.write_table(name, [{"label": row["label"], "text": row["text"]} for row in case.train])
    Path("ds.json").write_text(json.dumps(ZERO))
    config, text = converted(LARGE.format(model=case.settings["model"]["name"]))
    assert_has(config, batch__size=8, precision="fp16", memory__shard="optimizer", memory__offload=True)
    assert_has(config, optim__lr=2e-5, optim__warmup=1, optim__schedule="linear", data__max_length=512, seed=42)
    assert all(part in text for part in ("allgather_bucket_size", "loss_scale", "--fp16_opt_level", "--do_predict"))
    assert run_main("check", "my.yaml") == 0
    assert (len(train(config)), len(predict(config))) == (2, 14)


@pytest.mark.parametrize(
    ("launcher", "size"),
    [
        ("python", 6),
        ("CUDA_VISIBLE_DEVICES=0,3 python", 12),
        ("torchrun --nnodes 2 --nproc-per-node=4", 48),
        ("python -m torch.distributed.launch --nproc_per_node 2", 12),
        ("deepspeed --include localhost:1,2,3", 18),
        ("accelerate launch --num_processes 8 --num_machines 2", 48),
    ],
)
def test_the_batch_is_per_device_times_accumulation_times_gpus(launcher, size):
    config, _ = converted(f"{launcher} run_glue.py --per_gpu_train_batch_size 2 --gradient-accumulation-steps=3")
    assert config.batch.size == size


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "run_glue.py --task_name MRPC --max_steps 9 --max_grad_norm 0 --fp16 False --gpus 2",
            {"data__train": "hf:nyu-mll/glue:mrpc", "data__input": ["sentence1", "sentence2"], "run__steps": 9}
            | {"optim__clip": None, "precision": "fp32", "batch__size": 16, "data__max_length": 128},
        ),
        (
            "run_classification.py --text_column_names a,b --label_column_name y --evaluation_strategy steps "
            "--eval_steps 5 --load_best_model_at_end --metric_for_best_model eval_accuracy",
            {"data__input": ["a", "b"], "data__target": "y", "eval__every": 5, "eval__best": "accuracy"},
        ),
        (
            "run_seq2seq.py --task translation_en_to_ro --source_prefix 'to Romanian: ' --num_beams 4 --adafactor",
            {"data__target": "translation.ro", "data__prefix": "to Romanian: ", "optim__name": "adafactor"},
        ),
        (
            "run_clm.py --train_file a.txt --block_size 64 --warmup_ratio 0.1 --warmup_steps 0 --bf16",
            {"task": "causal_lm", "data__target": None, "data__holdout": 0.05, "optim__warmup": 0.1},
        ),
        (
            "run_mlm.py --train_file a.txt --line_by_line --mlm_probability 0.3 --max_seq_length 64",
            {"task": "masked_lm", "options": {"mask_rate": 0.3}, "data__max_length": 64, "data__target": None},
        ),
        ("run_audio_classification.py --train_file a.csv --eval_file b.csv", {"data__eval": "b.csv"}),
        (
            "run_audio_classification.py --dataset_name superb --dataset_config_name ks --label_column_name word",
            {"task": "audio_classification", "data__input": "audio", "data__target": "word"},
        ),
        (
            "run_speech_recognition_ctc.py --dataset_name o/voice --dataset_config_name tr --text_column_name sentence "
            "--train_split_name train+validation --gradient_checkpointing",
            {"data__train": ["hf:o/voice:tr#train", "hf:o/voice:tr#validation"], "data__eval": "hf:o/voice:tr#test"}
            | {"data__input": "audio", "options": {"vocabulary": "rebuild"}, "memory__recompute": True},
        ),
    ],
)
def test_each_script_keeps_its_meaning(command, expected):
    assert_has(converted(command)[0], **expected)


def test_the_speech_script_trains_all_but_the_convolutions(cases):
    settings = cases["ctc_group_norm"].settings
    flags = f"--model_name_or_path {settings['model']['name']} --train_file {settings['data']['train']} --max_steps 1"
    train(converted(f"run_speech_recognition_ctc.py {flags} --output_dir out")[0])
    frozen = json.loads(Path("out/base/index.json").read_text())
    assert frozen
    assert all(".feature_extractor." in name for name in frozen)


def test_json_arguments_and_shell_scripts_convert_alike():
    Path("args.json").write_text(json.dumps({"learning_rate": 1e-3, "max_seq_length": 64, "fp16": True}))
    Path("go.sh").write_text(
        "#!/bin/sh\nexport LR=1e-3\npython run_glue.py \\\n --learning_rate $LR --max_seq_length 64 --fp16 > log\n"
    )
    assert convert(["run_glue.py", "args.json"]) == convert(["args.json"]) == convert(["go.sh"])


def test_what_deepspeed_states_wins():
    stated = {
        "train_batch_size": 96,
        "bf16": {"enabled": True},
        "optimizer": {"params": {"lr": 1, "betas": [0.9, 0.95]}},
    }
    zero = {"stage": 3, "offload_optimizer": {"device": "none"}}
    Path("ds.json").write_text(json.dumps(stated | {"zero_optimization": zero, "scheduler": {"type": "WarmupLR"}}))
    config, text = converted("deepspeed run_glue.py --learning_rate 1e-4 --warmup_steps 7 --deepspeed ds.json")
    assert_has(config, batch__size=96, precision="bf16", optim__lr=1, optim__schedule="constant", optim__warmup=7)
    assert_has(config, memory__shard="full", memory__offload="auto")
    assert "wins over --learning_rate" in text
    assert config.optim.betas == [0.9, 0.95]


def test_nothing_is_dropped_silently_and_no_token_is_printed():
    flags = [*familiar.NEEDLESS, "label_smoothing_factor", "push_to_hub_token"]
    _, text = converted("run_glue.py " + " ".join(f"--{flag} {'s3cr3t' if 'token' in flag else 1}" for flag in flags))
    assert ([flag for flag in flags if f"--{flag}" not in text], "s3cr3t" in text) == ([], False)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("python run_qa.py --do_train", "run_qa.py is not a script that converts"),
        ("python run_glue.py --num_train_epochs $EPOCHS", r"--num_train_epochs is '\$EPOCHS', but takes a number"),
        ("python run_glue.py --learning_rate fast", "optim.lr is 'fast'"),
        ("python run_glue.py --deepspeed none.json", "none.json cannot be read"),
        ("python run_glue.py", "Give the whole command"),
    ],
)
def test_what_does_not_convert_says_why(command, said):
    with pytest.raises(Refusal, match=said):
        convert([command])


def test_languages_carry_over_to_the_models_that_have_them():
    flags = "--source_lang en_XX --target_lang ro_RO --forced_bos_token ro_RO --model_name_or_path"
    config, text = converted(f"run_translation.py {flags} facebook/mbart-large-50")
    assert (config.options, config.data.target) == (
        {"source_language": "en_XX", "target_language": "ro_RO"},
        "translation.ro",
    )
    assert "forced_bos_token" not in text
    assert converted(f"run_translation.py {flags} google-t5/t5-small")[0].options == {}
    config, _ = converted("run_speech_recognition_ctc_adapter.py --target_language tur --train_file a.csv")
    assert (config.options["language"], config.model.train_only) == ("tur", ["adapter_layer", "lm_head"])


def test_paths_from_home_are_read_and_gpus_drops_no_flag_of_the_launcher(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    tiny.write_table("a.csv", [{"review": "good", "label": "1"}])
    Path("job.sh").write_text("accelerate launch --mixed_precision bf16 run_glue.py --train_file ~/a.csv")
    text = convert(["~/job.sh", "--gpus", "4"])
    assert all(part in text for part in ("input: review", "size: 32", "--mixed_precision bf16"))


def test_trl_sft_converts_with_trls_own_defaults_and_trains(cases):
    Path("chats").mkdir()
    tiny.write_table("chats/train.jsonl", [{"prompt": "red cat", "completion": "sits"}] * 4)
    config, text = converted(
        f"trl sft --model_name_or_path {cases['answers'].config().model.name} --dataset_name chats --num_processes 2 "
        "--per_device_train_batch_size 2 --use_peft --lora_r 4 --lora_target_modules c_attn --packing "
        "--report_to tensorboard --max_steps 1 --use_cpu"
    )
    assert (config.task, config.data.input, config.data.target) == ("causal_lm", "prompt", "completion")
    assert (config.optim.lr, config.data.max_length, config.batch.size, config.precision) == (2e-5, 1024, 4, "bf16")
    assert (config.model.lora.rank, config.model.lora.alpha, config.model.lora.dropout) == (4, 32, 0.05)
    assert (config.log.trackers, config.data.eval, "--packing:" in text) == (["tensorboard"], None, True)
    assert len(train(config)) == 1


def test_trl_dpo_converts_from_its_file_and_flags_win():
    Path("dpo.yaml").write_text(
        "env: {HF_TOKEN: secret-value}\nmodel_name_or_path: a/b\ndataset_name: c/d\nbeta: 0.2\nloss_type: ipo\n"
        "eval_strategy: steps\neval_steps: 50\nlearning_rate: 5.0e-7\nfp16: true\nnum_processes: 4\n"
    )
    config, text = converted(
        "trl dpo --config dpo.yaml --beta 0.3 --load_in_4bit --use_peft --lora_target_modules all-linear"
    )
    assert (config.task, config.options, config.optim.lr, config.batch.size) == ("preference", {"beta": 0.3}, 5e-7, 32)
    assert (config.data.train, config.data.eval, config.eval.every) == ("hf:c/d#train", "hf:c/d#test", 50)
    assert (config.precision, config.model.frozen_dtype, config.model.lora.targets) == ("fp16", "nf4", [])
    assert ("--loss_type ipo" in text, "secret-value" in text) == (True, False)
