"""Giving each draw of a pass its key."""

import contextlib
import inspect
import itertools
import os
import pickle
import random
import re
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.compat.attributes import replaced
from samestep.compat.of_torch import tree_leaves
from samestep.compat.of_transformers import SPAN_MASKING
from samestep.data.generators import Generator, Purpose, keeping, keeping_rng_state, reseed, state_of
from samestep.data.passes import Axis, Pass
from samestep.data.sources.examples import Ints
from samestep.trainer.step import devices
from samestep.trainer.step.interception import Interception, calling_module, unintercepted
from samestep.trainer.step.randomness import functions
from samestep.trainer.step.randomness.keys import Key, Lines, hash_of, owners_of

COLLATE = "collate "  # starts the names of its sites

_NOT_THE_CALLER = ("torch.", "samestep.trainer.step.")


class Call(NamedTuple):
    """One draw, for the survey."""

    shape: tuple[int, ...]
    by_element: bool  # whether each element has a key of its own


class Tokens(NamedTuple):
    """Some consecutive tokens of a pass, as in a tile or in a rank's slice."""

    start: int
    size: int
    total: int


@dataclass(frozen=True)
class Drawers:
    """What may draw in a pass."""

    names: Mapping[nn.Module, str] = field(default_factory=dict)  # of the model's modules
    held: Sequence[Generator] = ()  # by the model or the task

    @cached_property
    def speech_code(self) -> list[Any]:
        modules = (sys.modules.get(name) for name in {kind.__module__ for m in self.names for kind in type(m).__mro__})
        return [module for module in modules if SPAN_MASKING in getattr(module, "__dict__", ())]


class Draws(Interception):
    """The random numbers of one pass, or of its `collate`."""

    watches = (*functions.KEYED, *functions.SEEDED, *functions.COMPOSITE)

    def __init__(self, micro: Pass, drawers: Drawers, device: torch.device, purpose: Purpose = Purpose.PASS) -> None:
        super().__init__()
        self.micro, self.muted, self.on_gpu = micro, micro.muted, devices.is_gpu(device)
        self.calls: dict[str, list[Call]] = defaultdict(list)  # by site
        self.unforeseen = False  # it has drawn something that the traits do not cover
        self.torch_left = 0  # a checksum of torch's own generators, if it has drawn from them past the keys
        self.rng_state = 0  # a checksum of the other generators, if it has drawn from them
        self.drawers, self.device, self._purpose = drawers, device, purpose
        self._prefix = COLLATE if purpose == Purpose.COLLATE else ""
        self._tickets = torch.Generator()  # what torch's own is, as long as only tickets are drawn from that
        self._keys: dict[tuple[Any, ...], Key | None] = {}  # by ticket
        self._lines: dict[tuple[Any, ...], Lines] = {}
        self._visits = Counter[tuple[Any, ...]]()
        self._attended: tuple[int, ...] | None = None
        self._corner = (0, 0, 0)  # of those rows' scores: the first head, query and key
        self._tokens: Tokens | None = None
        self._seeds: list[tuple[torch.Generator, int]] = []  # of those of torch's generators that the pass has seeded
        self._is_suspended = False

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """A model that draws nothing is not intercepted. Its generators are only looked at afterwards."""
        micro, traits, held = self.micro, self.micro.traits, self.drawers.held
        is_by_pass = traits.generators == "pass" or traits.by_pass
        own = [int(micro.identities[0]) + 1] if is_by_pass else []
        has_sites = any(site.startswith(COLLATE) == bool(self._prefix) for site in traits.axes)
        with contextlib.ExitStack() as stack:
            stack.enter_context(keeping(held))
            value = reseed(micro.seed, self._purpose, micro.step, *own, held=held)
            stack.enter_context(devices.seeded(self.device, value))
            self._tickets.manual_seed(value)
            generators = (each for each in (torch.default_generator, *held) if isinstance(each, torch.Generator))
            self._seeds = [(generator, generator.initial_seed()) for generator in generators]
            device_before, before = devices.random_state(self.device), self._other_generators()
            with self._intercepting() if has_sites or micro.watched or micro.muted else contextlib.nullcontext():
                yield
            left = torch.get_rng_state().numpy().tobytes() + devices.random_state(self.device)
            has_drawn = left != self._tickets.get_state().numpy().tobytes() + device_before
            self.torch_left = zlib.crc32(left) if has_drawn else 0
            self.rng_state = after if (after := self._other_generators()) != before else 0
        if not is_by_pass:
            self.unforeseen |= bool(self.torch_left or (self.rng_state and not traits.generators))

    def _other_generators(self) -> int:
        states = (state_of(generator) for generator in (random, np.random, *self.drawers.held))
        return zlib.crc32(pickle.dumps([state.numpy() if isinstance(state, Tensor) else state for state in states]))

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        def spans(compute: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            masks = functions.spec_augment(self, compute, *arguments, **options)
            return compute(*arguments, **options) if masks is None else masks

        with contextlib.ExitStack() as stack:
            for module in self.drawers.speech_code:  # it draws from numpy, which has no way to intercept
                keyed = torch.compiler.disable(partial(spans, getattr(module, SPAN_MASKING)))
                stack.enter_context(replaced(module, SPAN_MASKING, keyed))
            with self:
                yield

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func in functions.COMPOSITE:
            return self.inside(func, args, kwargs)
        result = functions.KEYED[func](self, *args, **kwargs) if func in functions.KEYED else None
        if func in functions.SEEDED:
            result = self._seeded(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result

    def _seeded(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        given = tree_leaves((args, kwargs))
        sizes = [size for each in given if isinstance(each, Tensor) for size in each.shape]
        sizes += [each for each in given if type(each) is int]
        if not (key := self.key(func.__name__, [1, *sizes], kwargs.get("generator"), by_element=False)):
            return None
        seed = int(key.seeds()[0])
        with keeping([torch.default_generator]), devices.seeded(self.device, seed):
            torch.default_generator.manual_seed(seed)
            return func(*args, **kwargs | {"generator": None})

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Run code whose draws do not count."""
        with replaced(self, "_is_suspended", True), keeping_rng_state():
            yield

    def attending(self, rows: Ints, head: int = 0, query: int = 0, key: int = 0) -> AbstractContextManager[None]:
        """Run a call of attention that takes only these of the packed rows, from this head, query and key on."""
        self._corner = head, query, key
        return replaced(self, "_attended", tuple(rows.tolist()))

    def on_tokens(self, start: int, size: int, total: int) -> AbstractContextManager[None]:
        """Run code on some of the `total` tokens that are being worked on. It draws what it would for them there."""
        outer = self._tokens or Tokens(0, total, total)
        return replaced(self, "_tokens", Tokens(outer.start + start, size, outer.total))

    def key(
        self, kind: str, shape: Sequence[int], generator: torch.Generator | None = None, by_element: bool = True
    ) -> Key | None:
        """The key of a draw. None leaves the draw to torch, as it does if the code has seeded the generator itself.

        Activation checkpointing restores torch's generator before it runs a block again. So each draw takes a ticket
        from that, and a ticket that has been seen gets the key that it got then.
        """
        asked = torch.default_generator if generator is None else generator
        if self._is_suspended or 0 in shape or (asked, asked.initial_seed()) not in self._seeds:
            return None
        with unintercepted():
            if (ticket := (_ticket(torch.default_generator), kind, *shape)) not in self._keys:
                _ticket(self._tickets)
                self._keys[ticket] = self._new_key(kind, Call(tuple(shape), by_element))
        return self._keys[ticket]

    def _new_key(self, kind: str, call: Call) -> Key | None:
        micro, module = self.micro, calling_module(self.drawers.names)
        site = f"{self._prefix}{module}: {kind} {len(call.shape)}d at {_place()}{' packed' * micro.packed}"
        axis = "step" if self._purpose == Purpose.STEP_LOSS else micro.traits.axes.get(site)
        if axis is None:
            axis = self._axes_of_like_blocks.get(_in_any_block(site))
        if self._attended is None:
            self.calls[site].append(call)
        else:
            axis = 0
        if axis is None:
            axis = "pass" if call.shape else "step"
            self.unforeseen |= not (micro.traits.together or micro.traits.by_pass)
        if micro.traits.by_pass and axis != "step":
            return None
        shape = whole = call.shape if call.by_element and call.shape else (1,)
        starts: tuple[int, ...] = () if self._attended is None else self._corner
        if (tokens := self._tokens) and not starts and shape[-2:-1] == (tokens.size,):
            starts, whole = (tokens.start, 0), (*shape[:-2], tokens.total, shape[-1])
        visit = self._visits[visited := (module, kind, self._attended, starts, tokens)]
        self._visits[visited] += 1
        is_muted = micro.muted and call.by_element and axis != "step"
        if (which := (shape, whole, axis, visit, self._attended, starts, is_muted)) not in self._lines:
            owners = owners_of(micro, whole, axis, visit, self._attended)
            self.unforeseen |= owners is None and not micro.traits.together
            owners = owners or owners_of(micro, whole, "pass", visit)
            assert owners is not None
            self._lines[which] = Lines(shape, owners, is_muted, starts)
        return Key(self._lines[which], hash_of(micro.seed, micro.step, self._purpose.value, module, kind))

    @cached_property
    def _axes_of_like_blocks(self) -> dict[str, Axis]:
        """The axes that like blocks have, for one that layerdrop hid from the survey."""
        found = defaultdict(set)
        for site, axis in self.micro.traits.axes.items():
            found[_in_any_block(site)].add(axis)
        return {site: axes.pop() for site, axes in found.items() if len(axes) == 1}


def _in_any_block(site: str) -> str:
    module, _, rest = site.partition(": ")
    return f"{re.sub('[0-9]+', '*', module)}: {rest}"


def _ticket(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


def _place() -> str:
    """The file, the line and the column of the code that draws."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    return _position(frame.f_code, frame.f_lasti)


@lru_cache(2**10)
def _position(code: CodeType, offset: int) -> str:
    line, _, column, _ = next(itertools.islice(code.co_positions(), offset // 2, None))
    return f"{os.path.basename(code.co_filename)}:{line}:{column}"
