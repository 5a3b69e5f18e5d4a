"""A model's weights in the dtype of the export. One layer is converted at a time, so there is never a second copy."""

import itertools
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from samestep.configs import Failure
from samestep.trainer.checkpoint import weights
from samestep.trainer.memory.usage import host_room
from samestep.trainer.run import average
from samestep.trainer.step.dtypes import DTYPES
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import is_hugging_face, is_packed, weight_count

_SPARE = 1.5  # times the export's size have to be free, or its tensors wait on disk


def convert(task: Task, model: nn.Module, scratch: Path, checkpoint: Path | None = None) -> nn.Module:
    """With plain layers for those in 4 bits, and with adapters added to their layers if the export is merged.

    The weights are the `checkpoint`'s, if there is one. Files in `scratch` may back them afterwards.
    """
    asked, numbers = task.config.model, itertools.count()
    dtype, has_adapters = DTYPES[asked.export_dtype], is_hugging_face(task) and asked.lora.rank
    is_tight = host_room() < _SPARE * weight_count(model) * dtype.itemsize
    done: set[nn.Parameter] = set()

    def cast(parameter: nn.Parameter) -> None:
        if parameter in done or not parameter.is_floating_point():
            return
        done.add(parameter)
        value = narrowed(parameter.detach(), dtype)
        if is_tight:  # the system can drop a mapped file's pages
            save_file({"value": value.contiguous()}, file := scratch / f"{next(numbers)}.safetensors")
            value = load_file(file)["value"]
        parameter.data = value

    def cast_all(part: nn.Module) -> None:
        for parameter in part.parameters():
            cast(parameter)

    for name, tensor in weights.map_model(model, checkpoint, average.WEIGHTS) if checkpoint else ():
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad and ".lora_" not in name:
            cast(tensor)  # at once, because one that ranks had divided has been put together in memory
    if has_adapters and not asked.lora.merge:  # the frozen weights are not exported, and so are never read
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            cast(parameter)
        return model.eval()
    if has_adapters:
        from samestep.trainer.tasks.huggingface import lora

        lora.merge_each(model, cast_all)
    if is_packed(dict(model.named_parameters())):
        from samestep.trainer.tasks import nf4

        for layer in (layer for layer in model.modules() if isinstance(layer, nf4.Packed)):
            nf4.unpack(layer)
            cast_all(layer)
    cast_all(model)
    return model.eval()


def narrowed(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    value = weight.to(dtype)
    if dtype == torch.float16 and value.isinf().any() and not weight.isinf().any():
        raise Failure("A weight is too large for model.export_dtype=fp16. Run the same command with bf16 or fp32.")
    return value
