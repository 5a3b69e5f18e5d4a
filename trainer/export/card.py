"""An export's model card. It may be published, so it holds numbers and fixed words, but no rows and no local paths."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from samestep.configs import Config, yaml_text
from samestep.configs.schema import PER_NODE, STEP, role_of
from samestep.configs.script import LOOP, applies
from samestep.configs.typed import dotted, leaves
from samestep.trainer.checkpoint.manifest import Manifest, config_of

_PIPELINES = {
    "classification": "text-classification",
    "token_classification": "token-classification",
    "embedding": "sentence-similarity",
    "masked_lm": "fill-mask",
    **dict.fromkeys(["causal_lm", "preference"], "text-generation"),
    **dict.fromkeys(["ctc", "speech_seq2seq"], "automatic-speech-recognition"),
    "audio_classification": "audio-classification",
    "image_classification": "image-classification",
    "vision_lm": "image-text-to-text",
}
_ALWAYS = ("seed", "batch.size", "optim.name", "optim.lr", "optim.schedule")


def card_of(stored: Manifest, base: Path, folder: Path) -> str:
    """`stored` is the exported checkpoint's manifest, `base` is its run's, and `folder` has the export's files."""
    config, progress = config_of(stored), stored["progress"]
    (library, loading), base_model = _loading(folder), _hub_name(base)
    facts = {"library_name": library, "base_model": base_model, "pipeline_tag": _PIPELINES.get(config.task)}
    header = yaml_text.write({key: value for key, value in facts.items() if value} | {"tags": ["samestep"]})
    task = "a script" if config.task == LOOP else f"the task `{_plain(config.task.rpartition(':')[2])}`"
    origin = f" from `{base_model}`" if base_model else ""
    lines = [f"---\n{header}---\n", "# Model card\n"]
    is_best = config.eval.best and progress["best_step"] == progress["step"]
    why = f", which was the best by `{_plain(config.eval.best or '')}`" if is_best else ""
    lines += [f"Trained{origin} by {task} with samestep: step {progress['step']:,} of {stored['steps']:,}{why}.\n"]
    if progress["eval_step"] == progress["step"] and progress["metrics"]:
        lines += _table("Metrics", {name: f"{value:.6g}" for name, value in progress["metrics"].items()})
        lines += ["They are of the run's own eval rows, of which there are `count`.\n"]
    lines += _table("Settings", _settings(config))
    if (
        library == "transformers"
        and config.task in _PIPELINES.keys() - {"embedding"}
        and "trust_remote_code" not in loading
    ):
        loading += f'\n\nfrom transformers import pipeline\n\nready = pipeline("{_PIPELINES[config.task]}", folder)'
    code = f"```python\nfolder = ...  # its path, or its name on the hub\n{loading}\n```\n"
    return "\n".join([*lines, "## Loading\n", code])


def _hub_name(base: Path) -> str | None:
    """The name of the pretrained model that a run began with, if it is on the hub."""
    origin = json.loads((base / "origin.json").read_bytes())["base"] if (base / "origin.json").exists() else {}
    return origin["name"] if origin.get("revision") else None


def _settings(config: Config) -> dict[str, Any]:
    """Those that decide the step, and are numbers or one of a few fixed words."""
    usual, values = (dict(dotted(dataclasses.asdict(each))) for each in (Config(), config))
    choices = {key for key, kind, _ in leaves(Config) if "Literal" in str(kind) and "str" not in str(kind)}
    shown = {}
    for key, value in values.items():
        is_safe = key in choices or isinstance(value, int | float) or key == "optim.betas"
        matters = (STEP in role_of(key) and PER_NODE not in role_of(key)) or key == "precision"
        if is_safe and matters and applies(key, config) and (key in _ALWAYS or value != usual.get(key)):
            shown[key] = value
    return shown


def _table(title: str, values: dict[str, Any]) -> list[str]:
    rows = (f"| `{_plain(name)}` | {value} |" for name, value in values.items())
    return [f"## {title}\n", "| Name | Value |", "|---|---|", *rows, ""]


def _plain(name: str) -> str:
    return re.sub(r"[^\w./@ -]", "_", name)


def _loading(folder: Path) -> tuple[str | None, str]:
    """The library that loads these files, and the code for that."""

    def read(name: str) -> dict[str, Any]:
        return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}

    if (folder / "modules.json").exists():
        code = "from sentence_transformers import SentenceTransformer\n\nmodel = SentenceTransformer(folder)"
        return "sentence-transformers", code
    config, adapter = read("config.json"), read("adapter_config.json")
    kind = _plain("".join(config.get("architectures") or ()))
    if adapter and not kind:
        return "peft", "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, folder)"
    if not kind:
        code = 'load_model(model, f"{folder}/model.safetensors")  # into the model as your code builds it'
        return None, f"from safetensors.torch import load_model\n\n{code}"
    kind = next((auto for auto, code in config.get("auto_map", {}).items() if str(code).endswith(f".{kind}")), kind)
    trust = ", trust_remote_code=True" * ("auto_map" in config)
    if not adapter:
        return "transformers", f"from transformers import {kind}\n\nmodel = {kind}.from_pretrained(folder{trust})"
    return "peft", (
        f"from peft import PeftConfig, PeftModel\nfrom transformers import AutoConfig, {kind}\n\n"
        "name = PeftConfig.from_pretrained(folder).base_model_name_or_path\n"
        f"config = AutoConfig.from_pretrained(folder{trust})\n"
        f"base_model = {kind}.from_pretrained(name, config=config, ignore_mismatched_sizes=True{trust})\n"
        "model = PeftModel.from_pretrained(base_model, folder)"
    )
