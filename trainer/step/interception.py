"""Taking the place of some of torch's functions for the length of a pass, with no change to the model's code."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from samestep.compat import of_torch

_BACKWARD = Tensor.backward, torch.autograd.backward, torch.autograd.grad


class Interception(TorchFunctionMode):
    """It lasts through backward passes, which may run blocks again, and it stays out of compiled graphs."""

    watches: ClassVar[tuple[Any, ...]]  # not a set, whose members torch.compile fails to hash

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Called in place of each function that it watches."""
        raise NotImplementedError

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.watches:
            return self._eagerly(func, args, kwargs or {})
        if func in _BACKWARD:
            return self.inside(func, args, kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eagerly(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self.intercept(func, args, kwargs)

    def inside(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Call one of torch's Python functions, and intercept what that calls. torch would leave the mode meanwhile."""
        with self:
            return _without_dispatch(func)(*args, **kwargs)


@functools.cache
def _without_dispatch(func: Any) -> Callable[..., Any]:
    """A copy that does not hand itself to the mode again. torch 2.11 has no `redispatch_function` for that."""
    asking = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = func.__globals__ | dict.fromkeys(asking, lambda *_: False)
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def unintercepted() -> contextlib.AbstractContextManager[Any]:
    """Run loops over small tensors, where a mode's Python would cost as much as the arithmetic."""
    return of_torch.DisableTorchFunction()


def calling_module(names: Mapping[nn.Module, str]) -> str:
    """The name of the innermost of these modules that is being called. The stack tells, so no module needs a hook."""
    frame: Any = inspect.currentframe()
    while frame:
        if (module := of_torch.module_called_in(frame)) is not None and module in names:
            return names[module]
        frame = frame.f_back
    return ""
