"""How much memory this process uses."""

import sys

import psutil
import torch


def peak_bytes(device: torch.device) -> int:
    """The most that tensors have taken on a GPU, or on CPU the peak size of the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
