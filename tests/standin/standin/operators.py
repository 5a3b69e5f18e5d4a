"""Every operator that has a CPU kernel runs on the device through that kernel, under a real card's rules."""

import contextlib
import functools

import torch

from standin import card
from standin.storage import CPU_KERNEL, find, on_device, on_host, register

# On CUDA, these read a value or a size back from the device.
_READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount", "_ctc_loss"}
_COPIES = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_ALLOCATING = {"empty", "empty_strided"}
_PRODUCTS = {torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default}
_STAGED_BYTES = 2**16  # CUDA copies this much from memory that is not pinned without making the host wait


@contextlib.contextmanager
def drawing_from(generator):
    """CPU kernels take their random numbers from `generator` instead of the host's."""
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _mapped(change, value):
    """Operators take and return only tensors and lists of them. torch's pytrees are ten times slower."""
    return type(value)(_mapped(change, item) for item in value) if type(value) in (list, tuple) else change(value)


def _check_devices(operator, tensors, device):
    name = operator._opname
    may_mix = name in _COPIES or (name in _INDEXING and not tensors[0].is_cpu)
    if not may_mix and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found gpu:0 and cpu, in {operator}")
    if isinstance(device, torch.device) and device.index not in (None, 0, card.selected):
        raise RuntimeError(f"{operator} is for {device}, but this process has selected card {card.selected}")


def _blocks_the_host(name, tensors, arguments, options):
    if name == "copy_" and tensors[0].is_cpu != tensors[1].is_cpu:
        non_blocking = arguments[2] if len(arguments) > 2 else options.get("non_blocking")
        target, source = tensors[:2]
        direct = target.is_pinned() if target.is_cpu else source.is_pinned() or source.nbytes <= _STAGED_BYTES
        return not (non_blocking and direct)
    return name in _READ_BACK or (name in _INDEXING and any(tensor.dtype == torch.bool for tensor in tensors[1:]))


def _compute(operator, arguments, options):
    if operator is torch.ops.aten.histc.default:  # which takes whole numbers only on a card
        return operator(arguments[0].float(), *arguments[1:], **options).to(arguments[0].dtype)
    if operator._overloadname == "Tensor" and not torch._C._should_allow_numbers_as_tensors(operator._opname):
        wanted = (isinstance(each.type, torch.TensorType) for each in operator._schema.arguments)
        arguments = [torch.as_tensor(each) if next(wanted) else each for each in arguments]  # numbers arrive unwrapped
    if operator in _PRODUCTS or operator._opname == "addmm_":
        card.products[operator._opname, arguments[-1].dtype] += 1
    if operator not in _PRODUCTS or {tensor.dtype for tensor in arguments} not in ({torch.bfloat16}, {torch.float16}):
        return operator(*arguments, **options)
    # A card adds up in fp32 too. Most CPUs are a hundred times slower in half precision.
    return operator(*(tensor.float() for tensor in arguments), **options).to(arguments[0].dtype)


def _run(operator, *arguments, **options):
    card.use()
    tensors = []
    _mapped(lambda leaf: isinstance(leaf, torch.Tensor) and tensors.append(leaf), [*arguments, *options.values()])
    _check_devices(operator, tensors, options.get("device"))
    card.busy |= operator._opname not in _ALLOCATING
    if _blocks_the_host(operator._opname, tensors, arguments, options):
        card.wait()

    twins = {id(tensor): on_host(tensor) for tensor in tensors}

    def twin(leaf):
        return torch.device("cpu") if isinstance(leaf, torch.device) else twins.get(id(leaf), leaf)

    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with drawing_from(card.generator) if is_random else contextlib.nullcontext():
        result = _compute(
            operator, _mapped(twin, arguments), {name: _mapped(twin, value) for name, value in options.items()}
        )
    if operator.namespace == "c10d":  # the twins must outlive the collective
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()

    for tensor in tensors:  # resize_ and out= may have given a twin new bytes
        host = twins[id(tensor)]
        if (host.shape, host.stride()) != (tensor.shape, tensor.stride()):
            on_device(host, into=tensor)
    given = {id(twins[id(tensor)]): tensor for tensor in tensors}

    def placed(leaf):
        return leaf if not isinstance(leaf, torch.Tensor) else given[id(leaf)] if id(leaf) in given else on_device(leaf)

    return _mapped(placed, result)


_names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
for _name in {*_names, "aten::copy_", "aten::convolution", "aten::convolution_backward"}:
    if _name.startswith(("aten::", "c10d::")):
        _operator = find(_name)
        if _operator.is_view or _operator._opname == "set_":  # they touch no bytes
            register(_operator, "PrivateUse1", functools.partial(_operator.redispatch, CPU_KERNEL))
        else:
            register(_operator, "PrivateUse1", functools.partial(_run, _operator))


def _add_product(total, first, second, out_dtype, *, out):
    """Only a card has it."""
    assert (total.dtype, first.dtype.itemsize, second.dtype) == (out_dtype, 2, first.dtype)
    card.products["addmm into fp32", first.dtype] += 1
    torch.addmm(on_host(total), on_host(first).float(), on_host(second).float(), out=on_host(out))
    return out


def _grouped_product(first, second, offs=None, **_):
    card.products["grouped_mm", first.dtype] += 1
    inputs = (on_host(tensor).float() for tensor in (first, second))
    return on_device(torch._grouped_mm(*inputs, offs=on_host(offs)).to(first.dtype))


register(torch.ops.aten.addmm.dtype_out, "PrivateUse1", _add_product)
register(torch.ops.aten._grouped_mm.default, "PrivateUse1", _grouped_product)


def _run_by_name(name, *arguments):
    return _run(find(name), *arguments)


# bitsandbytes has CUDA kernels for these, and may be imported later.
_of_bitsandbytes = torch.library.Library("bitsandbytes", "IMPL")
_QUANTISING = "quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"
for _name in *_QUANTISING, "optimizer_update_8bit_blockwise":
    _of_bitsandbytes.impl(_name, functools.partial(_run_by_name, f"bitsandbytes::{_name}"), "PrivateUse1")
