"""A device tensor and its twin on the host, which share their bytes. Also pinned host memory."""

import functools
import warnings
import weakref

import torch

from standin import card

aten = torch.ops.aten
GPU = torch.device("gpu", 0)
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_libraries = {namespace: torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d")}


def register(operator, key, kernel, **options):
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        _libraries[operator.namespace].impl(operator, kernel, key, allow_override=True, **options)


def find(name):
    """The operator called "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


class Block:
    """The host bytes behind a device storage, counted against the card's memory for as long as they live."""

    def __init__(self, host):
        self.host, self._release = host, lambda: None
        self.count(host.nbytes())

    def count(self, size):
        self._release()
        card.allocate(size)
        self.size, self._release = size, weakref.finalize(self, card.free, size)


def _point(tensor, storage, layout):
    arguments = storage, layout.storage_offset(), layout.shape, layout.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, *arguments)


def on_device(host, into=None):
    block = Block(host.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(block.host.data_ptr(), GPU, block.host.nbytes())
    storage.block = block
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into, storage, host)


def on_host(tensor):
    if tensor.device.type != "gpu":
        return tensor
    storage = tensor.untyped_storage()
    host = storage.block.host if storage.nbytes() else torch.UntypedStorage(0)
    twin = _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), host, tensor)
    return twin.conj() if tensor.is_conj() else twin


def _resize(storage, size):
    """FSDP frees gathered weights by resizing their storage to 0. The bytes stay, but turn into NaNs."""
    if not hasattr(storage, "block"):
        return _resize_on_host(storage, size)
    storage.block.host.fill_(255)
    storage.block.count(size)
    return storage


def _size(storage):
    """FSDP skips a resize if the size is right already."""
    return storage.block.size if hasattr(storage, "block") else storage.nbytes()


_resize_on_host = torch.UntypedStorage.resize_
torch.UntypedStorage.resize_, torch.UntypedStorage.size = _resize, _size


def _register_hook(tensor, hook):
    """An error of a hook is lost on its way out, where autograd calls this device's guard, which is in Python."""

    def deferring(gradient):
        try:
            return hook(gradient)
        except torch.OutOfMemoryError as error:
            card.deferred.append(error)

    return _register_plain_hook(tensor, deferring if tensor.device.type == "gpu" else hook)


_register_plain_hook, torch.Tensor.register_hook = torch.Tensor.register_hook, _register_hook


def _hook_saved_tensors(hooks, pack, unpack):
    def deferring(packed):
        before, card.unpacking = card.unpacking, True
        try:
            return unpack(packed)
        finally:
            card.unpacking = before

    _hook_plainly(hooks, pack, deferring)


_hooks = torch.autograd.graph.saved_tensors_hooks
_hook_plainly, _hooks.__init__ = _hooks.__init__, _hook_saved_tensors


def _allocate_on_host(kernel, keys, *arguments, pin_memory=None, **options):
    tensor = kernel.call_boxed(keys, *arguments, **options)
    if pin_memory:
        card.use()
        storage = tensor.untyped_storage()
        storage.pinned = True
        card.pin(storage.nbytes())
        weakref.finalize(storage, card.pin, -storage.nbytes())
    return tensor


def _pin(tensor, device=None):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, pin_memory=True).copy_(tensor)


for _empty in aten.empty.memory_format, aten.empty_strided.default:
    _kernel = functools.partial(_allocate_on_host, torch.library.get_kernel(_empty, "CPU"))
    register(_empty, "CPU", _kernel, with_keyset=True)
register(aten._pin_memory.default, "CPU", _pin)
register(aten.is_pinned.default, "CPU", lambda tensor, device=None: hasattr(tensor.untyped_storage(), "pinned"))
# Module.to assigns `parameter.data`, which asks whether the two devices' tensors are of one kind.
register(aten._has_compatible_shallow_copy_type.default, "CompositeImplicitAutograd", lambda *_: True)
