"""LoRA through peft. The model keeps its class, so tasks treat it like any other."""

import warnings
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from samestep.configs.errors import Refusal
from samestep.configs.schema import Lora

ADAPTER = "adapter_config.json"


def attach(model: Any, settings: Lora, whole: list[str]) -> None:
    """Freeze the model and add adapters. The modules named in `whole` are new, and train in full."""
    import peft

    assert settings.rank is not None
    linear = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not any(f"{name}.".startswith(f"{other}.") for other in whole)
    }
    for target in settings.targets:
        if not any(f".{name}".endswith(f".{target}") for name in linear):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise Refusal(f"model.lora.targets has {target!r}, but the model's linear layers are {known}.")
    chosen = [name for name in linear if any(f".{name}".endswith(f".{t}") for t in settings.targets or [name])]
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=settings.dropout,
        target_modules=chosen,
        fan_in_fan_out=all(isinstance(linear[name], Conv1D) for name in chosen),
    )
    vars(model)["peft_wrapper"] = peft.get_peft_model(model, config)  # not as a submodule: that would be a cycle
    for name in whole:
        model.get_submodule(name).requires_grad_(True)


def merged(model: Any) -> Any:
    return model.peft_wrapper.merge_and_unload()


def save_adapter(model: Any, whole: list[str], base: str, folder: Path) -> None:
    import peft

    tensors = peft.get_peft_model_state_dict(model.peft_wrapper, save_embedding_layers=False)
    for name in whole:
        tensors |= model.get_submodule(name).state_dict(prefix=f"base_model.model.{name}.")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    config = model.peft_wrapper.peft_config["default"]
    config.modules_to_save, config.base_model_name_or_path, config.inference_mode = whole or None, base, True
    config.save_pretrained(folder)


def with_adapter(model: Any, folder: Path) -> Any:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # the adapter holds both tied layers, alike
        return peft.PeftModel.from_pretrained(model, folder).merge_and_unload()
