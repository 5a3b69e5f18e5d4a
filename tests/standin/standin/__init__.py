"""A strict stand-in GPU on PyTorch's PrivateUse1 back end. The README beside this package describes it."""


def install():
    """torch calls this at the end of its own import, through the entry point in standin-0.dist-info."""
    import torch.distributed
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from standin import api

    _setup_privateuseone_for_python_backend("gpu", api)
    torch.distributed.Backend.default_device_backend_map["gpu"] = "gloo"
    torch.accelerator.empty_cache = api.empty_cache  # its own needs an allocator written in C++
    torch.accelerator.current_stream = api.current_stream  # FSDP has it wait for one of our events

    from standin import attention, autocast, operators, storage, varlen  # noqa: F401  (they register their kernels)
