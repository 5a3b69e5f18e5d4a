"""Building a Hugging Face model, with its pretrained weights or without, so that both have the same parameters."""

import contextlib
import copy
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.initialization import no_init_weights
from transformers.modeling_utils import load_state_dict

from samestep.compat import of_transformers
from samestep.data.hub import weight_files
from samestep.trainer.models import nf4
from samestep.trainer.models.files import Pretrained, plain_errors
from samestep.trainer.step.precision import HALF

log = logging.getLogger(__name__)


def skeleton(auto: Any, files: Pretrained, config: Any) -> Any:
    """The parameters that `with_weights` would give, with no values."""
    with plain_errors(files.name), no_init_weights():
        model = auto.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=files.remote_code)
    model.tie_weights()
    if config.dtype in HALF:  # as stored, for the plan of host memory
        for parameter in model.parameters():
            if parameter.is_meta and parameter.ndim > 1 and parameter.is_floating_point():
                parameter.data = parameter.data.to(config.dtype)
    for parameter in model.parameters():  # as from_pretrained leaves them, fixed position tables included
        parameter.requires_grad_(parameter.is_floating_point())
    return model


def conform(model: Any, stored: dict[str, bool]) -> None:
    """Tie and freeze as a run did. A model that is built from its config may differ from a loaded one in both."""
    distinct = dict(model.named_parameters())
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        if name in stored and name not in distinct:
            _untie(model, name)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(stored.get(name, parameter.requires_grad))


def _untie(model: Any, name: str) -> None:
    owner, _, attribute = name.rpartition(".")
    shared = model.get_parameter(name)
    setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(shared.detach().clone(), shared.requires_grad))


def untie_own_head(model: Any, files: Pretrained) -> None:
    """transformers ties the head of every T5, and unties it on loading if the checkpoint has another one."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    names = [name for name, parameter in model.named_parameters(remove_duplicate=False) if parameter is head]
    if len(names) > 1 and _has_own_head(files.root, names[0], names[-1]):
        _untie(model, names[-1])


def _has_own_head(files: Pretrained, embeddings: str, head: str) -> bool:
    folder, rows = files.folder(), dict[str, torch.Tensor]()
    for file in (folder / name for name in weight_files(folder) if name.endswith(".safetensors")):
        if file.exists():
            with plain_errors(files.name), safe_open(file, "pt") as stored:
                rows |= {name: stored.get_slice(name)[:8] for name in {embeddings, head}.intersection(stored.keys())}
    if rows:
        return len(rows) == 2 and not torch.equal(*rows.values())
    return is_untied(files)


def is_untied(files: Pretrained) -> bool:
    """Whether the config, as it was saved, has embeddings that are not tied."""
    return json.loads((files.folder() / "config.json").read_bytes()).get("tie_word_embeddings") is False


def with_weights(auto: Any, files: Pretrained, config: Any) -> tuple[Any, list[str]]:
    """The model, and the names of the parameters that the checkpoint lacks."""
    stored, config = files.load(transformers.AutoConfig), copy.deepcopy(config)
    wanted, known = (getattr(each.get_text_config(), "vocab_size", None) for each in (config, stored))
    resized = known and wanted != known and auto is not transformers.AutoModelForCTC
    text, padding = config.get_text_config(), getattr(config.get_text_config(), "pad_token_id", None)
    if resized:  # an added padding token has no row yet
        text.update({"vocab_size": known, "pad_token_id": padding if (padding or 0) < (known or 0) else None})
    settings = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    settings["use_kernels"] = False  # kernels that replace layers fail on the mixed dtypes of autocast
    if files.is_in_4_bits:
        nf4.library()
        config.quantization_config, settings["device_map"] = stored.quantization_config, {"": "cpu"}
    with _matrices_as_stored(files):
        model, report = files.load(auto, weights=True, config=config, **settings)
    if files.is_in_4_bits:
        nf4.adopt_published(model)
        of_transformers.forget_quantisation(model)
    missing = set(report["missing_keys"])
    if missing and getattr(stored, "tie_word_embeddings", False) and not config.tie_word_embeddings:
        missing -= _fill_untied(model, missing)
    if resized:
        widen_embeddings(model)
        model.resize_token_embeddings(wanted)  # the old rows stay, and new ones start near their mean
        model.config.get_text_config().pad_token_id = padding
        log.info("The embeddings now have %d rows, where the checkpoint has %d.", wanted, known)
    return model, sorted({*missing, *(name for name, *_ in report["mismatched_keys"])})


@contextlib.contextmanager
def _matrices_as_stored(files: Pretrained) -> Iterator[None]:
    """transformers loads each parameter in the dtype that the model's code gave it.

    One in the file's own dtype stays a view of the mapped file, which is read on use and which all ranks share. The
    rest of the model is built in fp32, so buffers and new weights do not depend on how the checkpoint was saved.
    """
    with plain_errors(files.name):
        stored = [tensor for path in files.weight_paths() for tensor in load_state_dict(path, "meta").values()]
    floats = [tensor for tensor in stored if torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.ndim > 1]
    kinds = {(tensor.shape, tensor.dtype) for tensor in floats}
    dtypes = {shape: {dtype for other, dtype in kinds if other == shape} for shape, _ in kinds}
    usual = {max(floats, key=torch.numel).dtype} if floats else set()

    def narrow(_: object, __: str, parameter: torch.nn.Parameter) -> None:
        found = dtypes.get(parameter.shape, usual if parameter.ndim == 3 else set())  # experts are stacked on loading
        if parameter.is_meta and parameter.is_floating_point() and len(found) == 1 and found <= set(HALF):
            parameter.data = parameter.data.to(next(iter(found)))

    with register_module_parameter_registration_hook(narrow):
        yield


def widen_embeddings(model: Any) -> None:
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        layer.float()


def _fill_untied(model: Any, missing: set[str]) -> set[str]:
    """Weights that the checkpoint holds once, for several layers, go into each. Returns the names of those filled."""
    copies = {name for name in missing if any(name.endswith(f".{key}") or name == key for key in _tied_keys(model))}
    embeddings = model.get_input_embeddings().weight
    copies = {name for name in copies if model.get_parameter(name).shape == embeddings.shape}
    with torch.no_grad():
        for name in copies:
            model.get_parameter(name).copy_(embeddings)
    return copies


def _tied_keys(model: Any) -> set[str]:
    return {key for module in model.modules() for key in of_transformers.tied_weights(module)}


def save(model: Any, folder: Path) -> None:
    of_transformers.save_all_weights(model)
    model.save_pretrained(folder)
