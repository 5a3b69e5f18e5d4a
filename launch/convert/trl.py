"""`trl sft` and `trl dpo`: their own flags, and where their defaults differ from the Trainer's."""

from samestep.launch.convert.draft import Draft, switch, whole
from samestep.launch.convert.scripts import header

TASKS = {"sft": "causal_lm", "dpo": "preference"}
_RATES = {"sft": 2e-5, "dpo": 1e-6}
_NEEDLESS = {
    "packing": "rows are packed where that is exact, and a step still counts rows, not packed sequences",
    "padding_free": "rows are packed where that is exact",
    "assistant_only_loss": "only the assistant's tokens are learnt",
    "completion_only_loss": "only the answer is learnt",
    "precompute_ref_log_probs": "the reference runs once, before training",
    "dataset_num_proc": "rows are prepared once, on all cores",
    "attn_implementation": "the attention is chosen for each pass",
    "use_liger_kernel": "the logits of tokens x vocabulary never exist",
    "lora_task_type": "it follows from the task",
    "use_bnb_nested_quant": "the scales of 4-bit weights are always quantised",
    "remove_unused_columns": "a column that would go unused is named",
    "no_remove_unused_columns": "a column that would go unused is named",
    "dtype": "weights that train are in fp32, and the others in the run's precision",
    "torch_dtype": "weights that train are in fp32, and the others in the run's precision",
}


def choose_task(draft: Draft, command: str) -> None:
    draft.kind, draft.settings["task"] = command, TASKS[command]
    usual = {"learning_rate": _RATES[command], "logging_steps": 10}
    if not ("fp16" in draft.flags and draft.peek("fp16", switch)):
        usual["bf16"] = True
    draft.flags = usual | draft.flags
    length = str(draft.take("max_seq_length max_length", 1024))
    draft.settings["data.max_length"] = "auto" if length.lower() == "none" else length
    _lora(draft)
    for flag, key in {"beta": "options.beta", "chat_template_path": "options.chat_template"}.items():
        if flag in draft.flags:
            draft.settings[key] = draft.take(flag, kind=float if flag == "beta" else str)
    if str(loss := draft.take("loss_type", "nll")).strip("[]'") not in ("nll", "chunked_nll", "sigmoid"):
        draft.no_equal.append(f"--loss_type {loss}: samestep has only the usual loss, which is used")
    for flag in draft.flags.keys() & _NEEDLESS.keys():
        draft.take(flag)
        draft.needless.append(f"--{flag}: {_NEEDLESS[flag]}")
    draft.needless.sort()


def _lora(draft: Draft) -> None:
    if draft.take("load_in_4bit", False, switch) and draft.take("bnb_4bit_quant_type", "nf4") == "nf4":
        draft.settings["model.frozen_dtype"] = "nf4"
    values = {
        "rank": draft.take("lora_r", 16, whole),
        "alpha": draft.take("lora_alpha", 32, float),
        "dropout": draft.take("lora_dropout", 0.05, float),
        "targets": draft.take("lora_target_modules", []),
        "merge": False,
    }
    if not draft.take("use_peft", False, switch):
        return
    if values["targets"] in ("all-linear", ["all-linear"]):
        del values["targets"]
    elif not values["targets"]:
        values["targets"] = ["q_proj", "v_proj"]
        draft.notes.append("q_proj and v_proj are peft's targets for most families. Without them, all layers adapt.")
    draft.settings |= {f"model.lora.{name}": value for name, value in values.items()}


def name_data(draft: Draft, evaluates: bool) -> None:
    name, config = draft.take("dataset_name"), draft.take("dataset_config")
    parts = {"train": draft.take("dataset_train_split", "train"), "eval": draft.take("dataset_test_split", "test")}
    if name:
        source = ":".join(filter(None, ["hf", name, config]))
        draft.settings |= {f"data.{split}": f"{source}#{parts[split]}" for split in list(parts)[: 1 + evaluates]}
    else:
        draft.notes.append("The command names no dataset. Set data.train.")
    if draft.take("dataset_streaming", False, switch):
        draft.settings["data.stream"] = True
    if draft.kind == "dpo":
        draft.settings["data.input"] = "prompt"
        return
    text = draft.take("dataset_text_field")
    columns = [text] if text else header(draft, ["messages"])
    if {"prompt", "completion"} <= set(columns):
        draft.settings |= {"data.input": "prompt", "data.target": "completion"}
        draft.notes.append('If prompts are plain text, set data.template="{prompt}", or a line break follows each.')
        return
    column = next((name for name in ("messages", "conversations") if name in columns), text or "text")
    draft.settings |= {"data.input": column, "data.target": None}
    if column != (text or "text"):
        draft.notes.append("Only the assistant's tokens are learnt. TRL does that only with --assistant_only_loss.")
