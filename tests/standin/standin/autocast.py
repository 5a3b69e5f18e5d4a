"""Autocast by CUDA's lists of operators, read from the C++ header that every build of torch ships."""

import functools
import re
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

from standin.storage import find, register

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_cast(leaf):
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return isinstance(leaf, torch.Tensor) and leaf.device.type == "gpu" and leaf.dtype in castable


def _run(operator, policy, *arguments, **options):
    leaves = tree_leaves((arguments, options))
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        if policy == "FP32_SET_OPT_DTYPE":
            if _is_cast(arguments[0]) and not any(isinstance(leaf, torch.dtype) for leaf in leaves):
                options["dtype"] = torch.float32
            return operator(*arguments, **options)
        has_fp32 = any(_is_cast(leaf) and leaf.dtype == torch.float32 for leaf in leaves)
        in_fp32 = policy == "FP32" or (policy == "PROMOTE" and has_fp32)
        dtype = torch.float32 if in_fp32 else torch.get_autocast_dtype("gpu")
        arguments, options = tree_map(lambda leaf: leaf.to(dtype) if _is_cast(leaf) else leaf, (arguments, options))
        return operator(*arguments, **options)


_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

_header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
for _policy in "LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE":
    _listed = re.search(rf"#define AT_FORALL_{_policy}\(_\)(.*)", _header)[1]
    for _packet, _overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", _listed):
        _operator = find(f"aten::{_packet}.{_overload}")
        register(_operator, "AutocastPrivateUse1", functools.partial(_run, _operator, _policy))
