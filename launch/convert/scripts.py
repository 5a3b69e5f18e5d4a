"""What each example script does by default: its task, its lengths and its columns."""

import contextlib
import os
import re
from typing import Any

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import readers
from samestep.launch.convert.draft import Draft, switch

# Each kind by a part of its script's name, and by flags that only it has.
_KINDS = {
    "translation": ("translation", "source_lang target_lang"),
    "summarization": ("summarization", "summary_column predict_with_generate max_source_length source_prefix"),
    "audio_classification": ("audio_classification", "max_length_seconds"),
    "masked_lm": ("mlm", "mlm_probability line_by_line"),
    "ctc": ("ctc", "audio_column_name freeze_feature_encoder chars_to_ignore"),
    "causal_lm": ("clm", "block_size validation_split_percentage"),
    "classification": ("glue|classification|xnli", "task_name max_seq_length text_column_names label_column_name"),
}
_GLUE = {
    **{task: ["sentence"] for task in ("cola", "sst2")},
    **{task: ["sentence1", "sentence2"] for task in ("mrpc", "rte", "stsb", "wnli")},
    "mnli": ["premise", "hypothesis"],
    "qnli": ["question", "sentence"],
    "qqp": ["question1", "question2"],
}
_SUMMARIES = {
    "cnn_dailymail": ["article", "highlights"],
    "xsum": ["document", "summary"],
    "samsum": ["dialogue", "summary"],
}
# The CTC script replaces the model's own values with these.
_CTC_CONFIG = {
    **dict.fromkeys(["attention_dropout", "activation_dropout", "feat_proj_dropout", "hidden_dropout"], 0.0),
    **{"final_dropout": 0.0, "layerdrop": 0.0, "mask_time_prob": 0.05, "mask_feature_prob": 0.0},
}


def choose_task(draft: Draft, script: str) -> None:
    old = str(draft.take("task", ""))  # of run_seq2seq.py
    if pair := re.fullmatch(r"translation_(\w+?)_to_(\w+)", old):
        draft.flags = {"source_lang": pair[1], "target_lang": pair[2]} | draft.flags
    named = [kind for kind, (name, _) in _KINDS.items() if re.search(name, old or script)]
    hinted = [kind for kind, (_, flags) in _KINDS.items() if draft.flags.keys() & flags.split()]
    foreign = script.startswith("run_") and script != "run_seq2seq"
    if not named and (foreign or not hinted):
        raise Refusal(
            f"{f'{script}.py is not a script that converts' if foreign else 'The arguments do not say what to train'}. "
            "Name run_glue.py, run_classification.py, run_summarization.py, run_translation.py, run_clm.py, "
            "run_mlm.py, run_audio_classification.py or run_speech_recognition_ctc.py before them, "
            "or trl sft or trl dpo."
        )
    draft.kind = (named or hinted)[0]
    draft.settings["task"] = "seq2seq" if draft.kind in ("translation", "summarization") else draft.kind
    if draft.kind not in ("ctc", "audio_classification"):
        draft.settings["data.max_length"] = 128 if draft.kind == "classification" else 1024


def name_data(draft: Draft) -> None:
    glue = str(draft.take("task_name", "")).lower()
    name, config = draft.take("dataset_name", glue and "nyu-mll/glue"), draft.take("dataset_config_name", glue)
    parts = {
        "train": draft.take("train_split_name"),
        "eval": draft.take("eval_split_name", "test" if draft.kind == "ctc" else ""),
    }
    if glue == "mnli":
        parts["eval"] = "validation_matched"
    parts |= {"test": "test_matched" if glue == "mnli" else ""} if "do_predict" in draft.flags else {}
    if name:
        for split, part in parts.items():
            first, *others = str(part or "").split("+")
            source = ":".join(filter(None, ["hf", name, config]))
            named = [f"{source}#{each}" for each in (first, *others)]
            draft.settings[f"data.{split}"] = named if others else named[0].rstrip("#")
    if "data.train" not in draft.settings:
        draft.notes.append("The command names no training data. Set data.train.")
    known = _GLUE.get(glue) or _SUMMARIES.get(str(name).rpartition("/")[2])
    inputs, target = _COLUMNS[draft.kind](draft, known)
    draft.settings |= {"data.input": inputs[0] if len(inputs) == 1 else inputs, "data.target": target}


def header(draft: Draft, guess: list[str]) -> list[str]:
    """The columns of the training file, which the scripts go by when none are named."""
    source = os.path.expanduser(str(draft.settings.get("data.train", "hf:")))
    with contextlib.suppress(Refusal):
        if not source.startswith("hf:") or os.path.isdir(re.split("[:#]", source)[1]):
            for row in readers.rows(Data(source, input=guess, target=None), "train"):
                if row.cells:
                    return list(row.cells)
    draft.notes.append("The training rows could not be looked at, so check data.input and data.target.")
    return guess


def _classification(draft: Draft, known: list[str] | None) -> tuple[list[str], Any]:
    target, named = draft.take("label_column_name", "label"), draft.take("text_column_names")
    if named or known:
        return known or str(named).split(","), target
    others = [name for name in header(draft, ["text", target]) if name != target] or ["text"]
    return ["sentence1", "sentence2"] if {"sentence1", "sentence2"} <= set(others) else others[:2], target


def _summarization(draft: Draft, known: list[str] | None) -> tuple[list[str], Any]:
    text, summary = draft.take("text_column"), draft.take("summary_column")
    columns = [text, summary] if text and summary else known or header(draft, ["text", "summary"])
    first, second = columns[0], columns[1] if columns[1:] else "summary"
    if language := draft.take("lang"):
        _languages(draft, language, language)
    return [text or first], summary or second


def _languages(draft: Draft, source: Any, target: Any) -> None:
    """The scripts give them to a tokenizer that has languages. T5's and Marian's have none of that kind."""
    forced = draft.take("forced_bos_token", target)
    if not re.search("t5|opus-mt|marian", str(draft.settings.get("model.name")).lower()):
        draft.settings |= {"options.source_language": source, "options.target_language": target}
    if forced != target:
        draft.no_equal.append(f"--forced_bos_token {forced}: generation starts with the target language, {target}")


def _translation(draft: Draft, _: list[str] | None) -> tuple[list[str], Any]:
    source, target = draft.take("source_lang"), draft.take("target_lang")
    if not source or not target:
        raise Refusal("A translation needs --source_lang and --target_lang.")
    _languages(draft, source, target)
    return [f"translation.{str(source).split('_')[0]}"], f"translation.{str(target).split('_')[0]}"


def _causal_lm(draft: Draft, _: list[str] | None) -> tuple[list[str], Any]:
    if not draft.take("line_by_line", False, switch):
        draft.notes.append("The script joins all text and cuts it into blocks. Here each row is one example.")
    if "data.eval" not in draft.settings:
        draft.settings["data.holdout"] = draft.take("validation_split_percentage", 5, float) / 100
    names = header(draft, ["text"])
    return ["text" if "text" in names else names[0]], None


def _masked_lm(draft: Draft, known: list[str] | None) -> tuple[list[str], Any]:
    draft.settings["options.mask_rate"] = draft.take("mlm_probability", 0.15, float)
    return _causal_lm(draft, known)


def _audio_classification(draft: Draft, _: list[str] | None) -> tuple[list[str], Any]:
    seconds = draft.take("max_length_seconds", 20, float)
    draft.notes.append(f"The script trains on a random {seconds:g} s of a longer clip. Here each clip is whole.")
    is_convolved = not re.search("whisper|ast-|/ast|w2v-bert", str(draft.settings.get("model.name")).lower())
    if draft.take("freeze_feature_extractor freeze_feature_encoder", True, switch) and is_convolved:
        draft.settings["model.train_only"] = ["feature_projection", ".encoder.", "projector", "classifier"]
    return [draft.take("audio_column_name", "audio")], draft.take("label_column_name", "label")


def _ctc(draft: Draft, _: list[str] | None) -> tuple[list[str], Any]:
    draft.settings["options.vocabulary"] = "rebuild"
    if language := draft.take("target_language"):  # of the script for MMS, which trains only the adapters and the head
        draft.settings |= {"options.language": language, "options.vocabulary": "extend"}
    draft.settings |= {f"model.config.{name}": draft.take(name, usual, float) for name, usual in _CTC_CONFIG.items()}
    if draft.take("freeze_feature_extractor freeze_feature_encoder", True, switch):
        masked = ["masked_spec_embed"] if draft.settings["model.config.mask_time_prob"] else []
        draft.settings["model.train_only"] = ["feature_projection", ".encoder.", *masked, "lm_head"]
    if language:
        draft.settings["model.train_only"] = ["adapter_layer", "lm_head"]
    return [draft.take("audio_column_name", "audio")], draft.take("text_column_name", "text")


_COLUMNS = {
    "classification": _classification,
    "summarization": _summarization,
    "translation": _translation,
    "causal_lm": _causal_lm,
    "masked_lm": _masked_lm,
    "audio_classification": _audio_classification,
    "ctc": _ctc,
}
