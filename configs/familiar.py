"""The names that the Trainer, its example scripts and DeepSpeed use, and what stands for them here."""

#: The value carries over as it is.
RENAMED = {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "trust_remote_code": "model.remote_code",
    "train_file": "data.train",
    **dict.fromkeys(["validation_file", "eval_file"], "data.eval"),
    "test_file": "data.test",
    "max_seq_length": "data.max_length",
    "max_source_length": "data.max_length",
    "block_size": "data.max_length",
    "max_target_length": "data.max_target_length",
    "source_prefix": "data.prefix",
    "max_train_samples": "data.max_rows.train",
    "max_eval_samples": "data.max_rows.eval",
    "max_val_samples": "data.max_rows.eval",
    "max_predict_samples": "data.max_rows.test",
    "max_test_samples": "data.max_rows.test",
    "dataloader_num_workers": "data.workers",
    "do_regression": "options.regression",
    "learning_rate": "optim.lr",
    "weight_decay": "optim.weight_decay",
    "adam_epsilon": "optim.eps",
    "eval_on_start": "eval.at_start",
    "warmup_ratio": "optim.warmup",
    "warmup_steps": "optim.warmup",
    "output_dir": "run.dir",
    "torch_compile": "run.compile",
    "num_beams": "eval.beams",
    "generation_num_beams": "eval.beams",
    "save_total_limit": "checkpoint.keep",
    "gradient_checkpointing": "memory.recompute",
    "seed": "seed",
    "run_name": "wandb.name",
}

_BATCH = "`batch.size`, the whole batch: per device x accumulation x GPUs. Accumulation follows from it"

#: The value is converted.
CONVERTED = {
    **dict.fromkeys(["per_device_train_batch_size", "per_gpu_train_batch_size", "gradient_accumulation_steps"], _BATCH),
    **dict.fromkeys(["train_batch_size", "train_micro_batch_size_per_gpu", "accumulate_grad_batches"], _BATCH),
    **dict.fromkeys(["per_device_eval_batch_size", "per_gpu_eval_batch_size"], "`batch.eval_size`, over all GPUs"),
    **dict.fromkeys(["num_train_epochs", "max_epochs"], "`run.epochs`"),
    "max_steps": "`run.steps`",
    **dict.fromkeys(["max_grad_norm", "gradient_clipping", "gradient_clip_val"], "`optim.clip`"),
    **dict.fromkeys(["optim", "adafactor"], "`optim.name`"),
    **dict.fromkeys(["adam_beta1", "adam_beta2"], "`optim.betas`"),
    "lr_scheduler_type": "`optim.schedule`",
    **dict.fromkeys(["fp16", "bf16", "tf32"], "`precision`"),
    **dict.fromkeys(["no_cuda", "use_cpu"], "`device: cpu`, or `--cpu`"),
    "logging_steps": "`log.every`",
    **dict.fromkeys(["eval_steps", "eval_strategy", "evaluation_strategy"], "`eval.every`"),
    **dict.fromkeys(["save_steps", "save_strategy"], "`checkpoint.every`"),
    **dict.fromkeys(["load_best_model_at_end", "metric_for_best_model"], "`eval.best`"),
    "report_to": "`log.trackers` and `wandb.mode`",
    **dict.fromkeys(["deepspeed", "fsdp", "zero_optimization"], "`memory.shard` and `memory.offload`"),
    **dict.fromkeys(["dataset_name", "dataset_config_name", "task_name"], "`data.train: hf:NAME:CONFIG`"),
    **dict.fromkeys(["train_split_name", "eval_split_name"], "`#SPLIT` after the dataset's name"),
    **dict.fromkeys(["text_column", "text_column_names", "audio_column_name", "source_lang"], "`data.input`"),
    **dict.fromkeys(["summary_column", "label_column_name", "text_column_name", "target_lang"], "`data.target`"),
    **dict.fromkeys(["lang", "forced_bos_token"], "`options.source_language` and `options.target_language`"),
    "validation_split_percentage": "`data.holdout`",
    **dict.fromkeys(["freeze_feature_encoder", "freeze_feature_extractor"], "`model.train_only`"),
}

#: Nothing has to be set.
NEEDLESS = {
    **dict.fromkeys(["do_train", "do_eval"], "`samestep train` trains, and evaluates on `data.eval` if it is set"),
    "do_predict": "`samestep predict` writes predictions for `data.test`",
    "predict_with_generate": "seq2seq always generates for its metrics",
    **dict.fromkeys(
        ["overwrite_output_dir", "resume_from_checkpoint"],
        "the same command resumes, and another `run.dir` starts anew",
    ),
    **dict.fromkeys(
        ["group_by_length", "train_sampling_strategy", "length_column_name", "pad_to_max_length", "sortish_sampler"],
        "each step is sorted and cut to pad least",
    ),
    **dict.fromkeys(
        ["auto_find_batch_size", "eval_accumulation_steps", "low_cpu_mem_usage"], "memory is planned before launch"
    ),
    **dict.fromkeys(
        ["fp16_opt_level", "fp16_backend", "half_precision_backend"], "mixed precision is PyTorch's autocast"
    ),
    **dict.fromkeys(
        ["overwrite_cache", "preprocessing_num_workers"], "rows are prepared once, and again after an edit"
    ),
    **dict.fromkeys(["local_rank", "ddp_find_unused_parameters", "ddp_backend"], "the ranks set themselves up"),
    "greater_is_better": "each metric's direction is known",
    "ignore_mismatched_sizes": "a head that does not fit the labels is replaced",
    **dict.fromkeys(["token", "hub_token", "use_auth_token"], "tokens come from `HF_TOKEN` or `hf auth login`"),
}


def advice(name: str) -> str | None:
    """What to do here instead of setting `name`."""
    name = name.lstrip("-").partition("=")[0].replace("-", "_")
    if name in NEEDLESS:
        return f"It is not needed: {NEEDLESS[name]}.".replace("`", "")
    use = RENAMED.get(name) or CONVERTED.get(name)
    return use and f"Use {use}.".replace("`", "")
