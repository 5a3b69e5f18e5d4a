"""The files with which transformers and peft load the model of a user's own script."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_FOLDER, _ADAPTER_KEYS = "for-export", "adapter_keys.json"
_PROMPT = "prompt_embeddings"  # peft's key


def save(model: Any, base: Path) -> None:
    """Keep them in the run's base/, so that an export needs no script. Other kinds of model have none."""
    folder, kinds = base / _FOLDER, {kind.__name__ for kind in type(model).__mro__}
    if "PeftModel" in kinds:
        import peft

        config = copy.deepcopy(model.peft_config[model.active_adapter])
        config.inference_mode, inner = True, type(model.get_base_model())
        kind = {"base_model_class": inner.__name__, "parent_library": inner.__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else kind)
        own = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
        keys = peft.get_peft_model_state_dict(model, model.state_dict(keep_vars=True), model.active_adapter)
        prompt = f"prompt_encoder.{model.active_adapter}."
        names = {key: prompt if key == _PROMPT else own.get(id(tensor)) for key, tensor in keys.items()}
        if all(names.values()):
            (base / _ADAPTER_KEYS).write_text(json.dumps(names))
        else:  # SHiRA and a few others compute what they save
            shutil.rmtree(folder)
    elif "PreTrainedModel" in kinds and hasattr(model, "can_generate"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")


def export(base: Path, tensors: dict[str, Tensor], dtype: str, folder: Path) -> None:
    """Put them beside the exported `tensors`, which have the dtype of this name."""
    if (base / _FOLDER).is_dir():
        shutil.copytree(base / _FOLDER, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    if (config := folder / "config.json").exists():
        config.write_text(json.dumps(json.loads(config.read_bytes()) | {"dtype": dtype}, indent=2))
    if (base / _ADAPTER_KEYS).exists():
        keys = json.loads((base / _ADAPTER_KEYS).read_bytes())
        adapter = {
            key: _prompt(folder, tensors, name) if key == _PROMPT else tensors[name].clone()
            for key, name in keys.items()
        }
        save_file(adapter, folder / "adapter_model.safetensors", {"format": "pt"})


def _prompt(folder: Path, tensors: dict[str, Tensor], prefix: str) -> Tensor:
    """What the encoder of prompt tuning, prefix tuning or p-tuning makes. peft saves that in place of the encoder."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(folder))
    own = {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}
    if not any(name.startswith(("mlp_head.", "transform.")) for name in own):
        return own["embedding.weight"].clone()
    config.inference_mode = False
    encoder = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type](config).eval()
    encoder.load_state_dict(own)
    with torch.no_grad():
        prompt: Tensor = encoder(torch.arange(len(own["embedding.weight"]))[None])[0]
    return prompt.to(own["embedding.weight"].dtype)
