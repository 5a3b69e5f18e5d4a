"""Finding, seeding and restoring random generators.

Their seeds follow from where in the run we are, so no checkpoint has to store them.
"""

import contextlib
import functools
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch

from samestep.own_code import is_installed

Generator = Any  # one of _KINDS, or the module `random` or `numpy.random`, which stands for its global one

_KINDS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_PLAIN = str, bytes, int, float, type, types.NoneType, types.ModuleType, torch.Tensor, np.ndarray, random.SystemRandom
_MOST_MEMBERS = 256  # a longer list or dict holds data, not transforms
_MOST_OBJECTS = 100_000
_MACHINERY = ("samestep.trainer.run.", "samestep.trainer.step.")  # which a script's loss may refer to


def held_by(*roots: Any) -> list[Generator]:
    """The generators among the attributes of `roots`, at any depth, and among the variables that their code names.

    An installed package's globals are left alone. They serve the whole process, as for the names of temporary files.
    """
    seen, found = dict[int, Any](), []
    waiting = deque(member for root in roots for member in _members(root))
    while waiting and len(seen) < _MOST_OBJECTS:
        thing = waiting.popleft()
        if isinstance(thing, _PLAIN) or id(thing) in seen or str(type(thing).__module__).startswith(_MACHINERY):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, _KINDS):
            found.append(thing)
        else:
            waiting.extend(_members(thing))
    return [generator for generator in found if generator is not torch.default_generator]


def _members(thing: Any) -> Iterable[Any]:
    if type(thing) in (list, tuple, dict):
        members = thing.values() if isinstance(thing, dict) else thing
        return members if len(members) <= _MOST_MEMBERS else ()
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, types.MethodType | types.BuiltinMethodType):
        return thing.__self__, getattr(thing, "__func__", None)
    if isinstance(thing, types.FunctionType):
        return _named_by(thing)
    kind: Any = type(thing)
    own = vars(thing) if kind.__dictoffset__ else {}
    return [*own.values(), *(member for base in _searched_bases(kind) for member in vars(base).values())]


@functools.lru_cache(1024)
def _searched_bases(kind: Any) -> list[type]:
    return [
        base for base in kind.__mro__ if not is_installed(getattr(sys.modules.get(base.__module__), "__dict__", {}))
    ]


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    """Its defaults and the variables that it closes over. Unless it is installed, also the globals that it names."""
    yield function.__defaults__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents
    codes = [] if is_installed(function.__globals__) else [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        yield from map(function.__globals__.get, code.co_names)


def seed_all(generators: Sequence[Generator], value: int) -> None:
    """Each gets a seed of its own, which follows from `value` and from its place in the list."""
    for at, generator in enumerate(generators, 1):
        own = (value + at * 0x9E3779B9) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own)


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


@contextlib.contextmanager
def keeping(generators: Sequence[Generator]) -> Iterator[None]:
    """The generators go on afterwards as they would have."""
    states = list(map(state_of, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif hasattr(generator, "setstate"):
                generator.setstate(state)
            else:
                generator.set_state(state)


class Purpose(IntEnum):
    """What random numbers are drawn for. Each purpose has seeds of its own."""

    SETUP = 0
    EXAMPLE = 1
    PASS = 2
    BODY = 3  # of a user's own loop
    STEP_LOSS = 4
    COLLATE = 5
    ORDER = 6  # of a user's sampler


def reseed(seed: int, purpose: Purpose, *position: int, held: Sequence[Generator] = ()) -> int:
    """Seed torch's CPU generator, numpy, `random` and the `held` ones. Returns the value, for a device's generator."""
    value = int(np.random.SeedSequence([seed, purpose, *position]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    np.random.seed(value)
    random.seed(value)
    seed_all(held, value)
    return value


@contextlib.contextmanager
def keeping_rng_state(held: Sequence[Generator] = ()) -> Iterator[None]:
    """The generators that `reseed` sets go on afterwards as they would have."""
    with keeping([random, np.random, torch.default_generator, *held]):
        yield
