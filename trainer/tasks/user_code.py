"""Finding what a setting of the form FILE.py:Name or module:Name points to."""

import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep import own_code
from samestep.configs import Refusal, did_you_mean


def find_code(text: str, key: str) -> Any:
    """The object that `text` names, or None if it has another form.

    `key` is the setting that holds `text`, for messages.
    """
    where, colon, name = text.rpartition(":")
    if not colon or not name.isidentifier():
        return None
    module = _from_file(Path(where).expanduser(), key) if where.endswith(".py") else _from_name(where, key)
    if not hasattr(module, name):
        raise Refusal(f"{key} is {text}, but {where} has no {name}.{did_you_mean(name, reversed(vars(module)))}")
    return getattr(module, name)


def code_checksum(kind: type | ModuleType) -> str | None:
    """A checksum of the file that defines a class or a module. A notebook's has none."""
    try:
        return own_code.checksum_of(Path(inspect.getfile(kind)))
    except (OSError, TypeError):
        return None


def _from_file(path: Path, key: str) -> ModuleType:
    if not path.is_file():
        raise Refusal(f"{key} names {path}, but there is no such file in {Path.cwd()}.")
    path = path.resolve()
    # Its own name where that is free, so that its neighbours and pickle find it.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    _make_importable(path.parent)
    spec = own_code.spec_of(name, str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _from_name(name: str, key: str) -> ModuleType:
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports failed
        raise Refusal(
            f"{key} names the module {name}, which cannot be found. For a file, write FILE.py:Name."
        ) from None


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that a user's file never hides a library
