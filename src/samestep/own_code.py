"""The user's own Python files: which they are, and keeping them as they were for a job's restarts.

A job may be restarted or requeued long after its script was edited for the next experiment. So the launcher names a
file in an environment variable. The job's first start copies its code there, and later starts run that copy.
"""

import functools
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from samestep.text_files import replace_file

COPY = "SAMESTEP_CODE_COPY"
_PACKAGES = {*sys.stdlib_module_names, "samestep"}  # installed wherever they lie


def file_of(module: Any) -> str | None:
    """A module's source file. samestep's own do not count, since a run goes on after an upgrade."""
    file, name = (getattr(module, "__dict__", {}).get(key) for key in ("__file__", "__name__"))
    return file if isinstance(file, str) and not f"{name}.".startswith("samestep.") else None


def is_installed(module: dict[str, Any]) -> bool:
    """Whether the module with these globals came with Python or with an installer, and so is no file of a project."""
    return _is_installed(str(module.get("__name__")), str(module.get("__file__")))


@functools.cache
def _is_installed(name: str, file: str) -> bool:
    return bool({"site-packages", "dist-packages"} & {*Path(file).parts}) or name.partition(".")[0] in _PACKAGES


def modules_in(folders: Collection[Path]) -> dict[str, Path]:
    """The loaded modules that lie there and were not installed, with their files."""
    found = {}
    for name, module in list(sys.modules.items()):
        if (file := file_of(module)) and file.endswith(".py") and not is_installed(vars(module)):
            found[name] = Path(file).resolve()
    within = {name: file for name, file in found.items() if any(map(file.is_relative_to, folders))}
    return {name: file for name, file in within.items() if str(file) in _copied() or file.is_file()}


def folders_on_path() -> set[Path]:
    """Those that modules are imported from, other than Python's own."""
    folders = {Path(entry).resolve() for entry in sys.path}
    prefixes = [Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)]
    return {folder for folder in folders if not any(map(folder.is_relative_to, prefixes))}


def content_of(file: Path) -> bytes:
    copied = _copied().get(str(file.resolve()))
    return file.read_bytes() if copied is None else copied["content"].encode("latin-1")


def checksum_of(file: Path) -> str:
    return hashlib.sha256(content_of(file)).hexdigest()


def keep_for_restarts(modules: dict[str, Path]) -> None:
    if not (path := os.environ.get(COPY)) or os.path.exists(path):
        return
    copies = {str(at): {"name": name, "content": content_of(at).decode("latin-1")} for name, at in modules.items()}
    replace_file(Path(path), json.dumps(copies).encode(), 0o600)


def is_restart() -> bool:
    """Whether a launcher or a scheduler has started this job before."""
    counts = (os.environ.get(name, "0") for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))
    return bool(_copied()) or any(count != "0" for count in counts)


@functools.cache
def _copied() -> dict[str, Any]:
    path = os.environ.get(COPY)
    return dict(json.loads(Path(path).read_bytes())) if path and os.path.exists(path) else {}


class _Loader(importlib.machinery.SourceFileLoader):
    """It runs the copy if there is one, under the name of the original."""

    def get_code(self, fullname: str) -> Any:
        return compile(content_of(Path(self.path)), self.path, "exec", dont_inherit=True)


def spec_of(name: str, file: str) -> Any:
    return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, *_: Any, **__: Any) -> Any:
        file = next((file for file, copy in _copied().items() if copy["name"] == fullname), None)
        return spec_of(fullname, file) if file else None


def import_from_copy() -> None:
    if _copied():
        sys.meta_path.insert(0, _Finder())
