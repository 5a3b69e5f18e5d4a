"""LoRA through peft. The model keeps its class, so tasks treat it like any other."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from samestep.configs import Refusal
from samestep.configs.schema import Lora
from samestep.trainer.models import nf4
from samestep.trainer.models.families import quirks
from samestep.trainer.step.precision import HALF

_NOT_PLAIN = ("Router", "GroupedLinear")  # subclasses of Linear that compute something else
_OTHER_SENSES = ("vision_config", "audio_config")


def _library() -> Any:
    """peft imports bitsandbytes if that is installed, which would download a kernel."""
    if importlib.util.find_spec("bitsandbytes"):
        nf4.library()
    return importlib.import_module("peft")


def attach(model: Any, settings: Lora, whole: list[str], stored: Collection[str] | None = None) -> None:
    """Freeze the model and add adapters. The modules named in `whole` are new, and train in full.

    For a run that has begun, the names of its `stored` parameters decide which layers have adapters.
    """
    import peft

    from samestep.compat import of_peft

    assert settings.rank is not None
    layers, experts = _linear_layers(model, whole), _expert_weights(model)
    layers += _vocabulary_layers(model, whole, settings.targets)
    if stored is not None:
        adapted = {name.partition(".lora_")[0] for name in stored if ".lora_" in name}
        layers = [name for name in layers if name in adapted]
        experts = [name for name in experts if name.rpartition(".")[0] in adapted]
    chosen = _targeted([*layers, *experts], settings.targets)
    if stored is None and not settings.targets:
        unused = _other_senses(model)
        chosen = [name for name in chosen if not _is_within(name, unused)] or chosen
    layers, experts = ([name for name in names if name in chosen] for names in (layers, experts))
    if not chosen:
        raise Refusal("This model has no linear layer for LoRA. Unset model.lora.rank, and see model.train_only.")
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        lora_dropout=0 if experts else settings.dropout,  # peft has none for experts, and refuses it
        target_modules=layers,
        target_parameters=experts or None,
        fan_in_fan_out=not experts and all(isinstance(model.get_submodule(name), Conv1D) for name in layers),
    )
    with _seeming_fp32(model), of_peft.without_importing_bitsandbytes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # a config may say so of layers that are not tied
        vars(model)["peft_wrapper"] = peft.get_peft_model(model, config)  # not as a submodule: that would be a cycle
    if experts and settings.dropout:
        for name in layers:
            of_peft.set_dropout(model.get_submodule(name), settings.dropout)
    for name in whole:
        model.get_submodule(name).requires_grad_(True)


@contextlib.contextmanager
def _seeming_fp32(model: nn.Module) -> Iterator[None]:
    """peft would round new adapters to the dtype of their layer."""
    halves = {parameter: parameter.data for parameter in model.parameters() if parameter.dtype in HALF}
    for parameter in halves:
        parameter.data = parameter.new_zeros((), dtype=torch.float32).expand_as(parameter)
    try:
        yield
    finally:
        for parameter, data in halves.items():
            parameter.data = data


def _linear_layers(model: Any, whole: list[str]) -> list[str]:
    """Or, in a convolutional network that has none, its convolutions."""
    modules = {name: module for name, module in model.named_modules() if not _is_within(name, whole)}
    return [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not model.get_output_embeddings()
        and not type(module).__name__.endswith(_NOT_PLAIN)
        and not (name.endswith(".out_proj") and quirks(model.config).bypasses_out_proj)
    ] or [name for name, module in modules.items() if type(module) is nn.Conv2d and module.groups == 1]


def _vocabulary_layers(model: Any, whole: list[str], targets: list[str]) -> list[str]:
    """The embeddings and the output layer, which are adapted only where `targets` name them."""
    found, modules = [], dict(model.named_modules())
    for name in (name for name in modules if _is_named(name, targets)):
        if not (isinstance(layer := modules[name], nn.Embedding) or layer is model.get_output_embeddings()):
            continue
        if _is_within(name, whole):
            raise Refusal(f"{name} trains in full, since it is new or has grown. Take it out of model.lora.targets.")
        if tied := [other for other, each in modules.items() if other != name and _has(each, layer.weight)]:
            way = "Set model.config.tie_word_embeddings=false, or take" if len(tied) == 1 else "Take"
            raise Refusal(
                f"{name} is tied to {tied[0]}, so merging an adapter into one would change both. {way} it out of "
                "model.lora.targets."
            )
        found.append(name)
    return found


def _has(module: nn.Module, weight: Any) -> bool:
    return any(own is weight for own in module.parameters(recurse=False))


def _expert_weights(model: Any) -> list[str]:
    """A mixture of experts holds one layer of all its experts in a single parameter."""
    return [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and ".experts." in name]


def _targeted(names: list[str], targets: list[str]) -> list[str]:
    for target in targets:
        if not any(_is_named(name, [target]) for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise Refusal(
                f"model.lora.targets has {target!r}, but LoRA can adapt only {known}, "
                "the embeddings and the output layer."
            )
    return [name for name in names if not targets or _is_named(name, targets)]


def _is_named(name: str, targets: list[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _other_senses(model: Any) -> set[str]:
    """The towers and projectors of a multimodal model, which text never goes through."""
    parts = {name: module for name, module in model.named_modules() if isinstance(module, transformers.PreTrainedModel)}
    towers = {type(getattr(part.config, sense, None)) for part in parts.values() for sense in _OTHER_SENSES}
    found = {name for name, part in parts.items() if type(part.config) in towers}
    for name, part in parts.items():
        if any(getattr(part.config, sense, None) for sense in _OTHER_SENSES):
            children = {f"{name}.{child}".lstrip(".") for child, _ in part.named_children()}
            found |= {child for child in children if not any(_is_within(other, [child]) for other in parts)}
    return found


def _is_within(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def merge_each(part: nn.Module, then: Callable[[nn.Module], None]) -> None:
    """Add the adapters to their layers, one layer at a time and in fp32, and call `then` with each."""
    for child in part.children():
        if not _is_adapted(child):
            merge_each(child, then)
            continue
        nf4.dequantise(child)
        for layer in filter(_is_adapted, list(child.float().modules())):  # those of experts are nested
            layer.merge()  # type: ignore[operator]
        then(child)


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(layer, "base_layer") and hasattr(layer, "merge")


def merged(adapted: Any) -> Any:
    """The base model of a peft model, with the adapters added to its weights."""
    was_tied = getattr(adapted.get_base_model().config, "tie_word_embeddings", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All adapters are already merged|Input and output embeddings are no longer")
        model = adapted.merge_and_unload()
    # peft unties a head that is not the input embeddings. T5Gemma's is its decoder's, and would be lost on saving.
    head = getattr(model.get_output_embeddings(), "weight", None)
    if was_tied and sum(_has(module, head) for module in model.modules()) > 1:
        model.config.tie_word_embeddings = True
    return model


def save_adapter(model: Any, task_type: str | None, base: dict[str, Any], folder: Path) -> None:
    """`base` has the name and the revision of the model that the adapter is for."""
    peft = _library()
    tensors = peft.get_peft_model_state_dict(model.peft_wrapper, save_embedding_layers=False)
    whole = _trained_in_full(model)
    for name, module in model.named_modules():
        if name.endswith(tuple(whole)):  # as peft matches them, so a tower's `head` goes with the model's
            merge_each(nn.ModuleList([module]), lambda _: None)
            nf4.dequantise(module)
            held = module.state_dict(prefix=(prefix := f"base_model.model.{name}."))
            tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
            tensors |= {key.replace(".base_layer", ""): tensor for key, tensor in held.items() if ".lora_" not in key}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    config = model.peft_wrapper.peft_config["default"]
    config.base_model_name_or_path, config.revision = base["name"], base["revision"]
    config.modules_to_save, config.task_type, config.inference_mode = whole or None, task_type, True
    kind = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if task_type else kind)


def _trained_in_full(module: nn.Module, prefix: str = "") -> list[str]:
    """The outermost modules that train and are no adapters."""
    found = []
    for name, child in module.named_children():
        if not name.startswith("lora_") and (trains := [parameter.requires_grad for parameter in child.parameters()]):
            found += [prefix + name] if all(trains) else _trained_in_full(child, f"{prefix}{name}.")
    return found


def with_adapter(model: Any, folder: Path) -> Any:
    """A peft model. A head of another size than the model's is left out."""
    peft = _library()
    stored = peft.load_peft_weights(str(folder), "cpu")
    saved = {name.replace(".base_layer", "") for name in stored}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if f"base_model.model.{name}" in saved:  # it trained in full, and must not be rounded
            parameter.data = parameter.float()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # the adapter holds both tied layers, alike
        adapted = peft.PeftModel.from_pretrained(model, folder, ignore_mismatched_sizes=True, torch_device="cpu")
    # peft renames the keys as it would an old checkpoint's. In some families, such as Laguna, that loses layers.
    for name, parameter in adapted.named_parameters():
        if ".lora_" in name and (factor := stored.get(name.replace(".default", ""))) is not None:
            if factor.shape != parameter.shape:
                raise Refusal(
                    f"The adapter has {name} in the shape {list(factor.shape)}, and peft makes that "
                    f"{list(parameter.shape)} for this model. Export its run with model.lora.merge=true, and name that."
                )
            parameter.data = factor.to(parameter)
    return adapted


def carry_on(adapted: Any, settings: Lora, whole: list[str]) -> Any:
    """The base model of a peft model, with new adapters that start as the old ones ended."""
    from samestep.compat import of_peft

    old, before = adapted.peft_config["default"], of_peft.factors_of(adapted.get_base_model())
    plain = old.peft_type == "LORA" and not old.use_dora and old.bias == "none"
    in_full = of_peft.trained_copies(adapted.get_base_model())
    model = adapted.unload()
    for name, module in in_full.items():  # peft has put the untrained ones back
        model.get_submodule(name).load_state_dict(module.state_dict())
    vars(model).pop("peft_config", None)
    attach(model, settings, [*whole, *in_full])
    after = of_peft.factors_of(model)
    if not plain or any(name not in after or after[name][0].shape != down.shape for name, (down, *_) in before.items()):
        raise Refusal(
            "model.name is an adapter, and with model.lora.merge=false that adapter is trained further. This needs "
            f"plain LoRA, model.lora.rank={getattr(old, 'r', settings.rank)}, and model.lora.targets that cover its "
            "layers. Or set model.lora.merge=true."
        )
    with torch.no_grad():
        for name, (down, up, scale) in before.items():
            after[name][0].copy_(down)
            after[name][1].copy_(up * (scale / after[name][2]))
    return model
