"""What a forward pass changes in a model besides gradients: buffers such as batch norm's statistics, and modes."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel import local

_LINE = 4093  # words. A prime, so that the lines cut across a matrix's own rows


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    kept = model.state_dict(keep_vars=True).keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in kept}


def broadcast_buffers(model: nn.Module, mesh: Mesh) -> None:
    """All ranks start from rank 0's, as they do from its weights."""
    if mesh.ranks > 1:
        with torch.no_grad():
            for buffer in persistent_buffers(model).values():
                agreed = buffer.contiguous()
                dist.broadcast(agreed, src=0)
                buffer.copy_(agreed)


class Snapshot:
    """Copies of tensors, to undo passes that do not count."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device | None = None) -> None:
        self._copies = [(tensor, local(tensor.data).to(device, copy=True)) for tensor in tensors]

    def restore(self) -> None:
        with torch.no_grad():
            for tensor, copy in self._copies:
                if (own := local(tensor.data)).shape == copy.shape:  # a loss may have given it other data
                    own.copy_(copy)


@contextlib.contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])  # a model may do more there than set its flags
        for module, training in modes.items():
            module.training = training


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """A checksum of this rank's part of each tensor. Values that only change places change it too."""
    return {name: zlib.crc32(_margins(local(tensor)).cpu().numpy().data) for name, tensor in tensors.items()}


def _margins(tensor: Tensor) -> Tensor:
    """With its words laid out in lines: the sum of each line and of each column, and the words that are left over."""
    words = tensor.reshape(-1).view(torch.uint8)
    if not (len(words) % 4 or words.storage_offset() % 4):  # summing bytes would first copy them all into wide words
        words = words.view(torch.int32)
    whole = len(words) - len(words) % _LINE
    lines = words[:whole].view(-1, _LINE)
    return torch.cat([lines.sum(0, dtype=torch.int32), lines.sum(1, dtype=torch.int32), words[whole:].int()])
