"""What a checkpoint says about itself, and whether that is still true."""

import contextlib
import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal, typed
from samestep.data.cache import sha256_of
from samestep.trainer.checkpoint import migration
from samestep.trainer.checkpoint.disk import flush, partial, replace_text

FORMAT = 2
NAME = "manifest.json"
Manifest = dict[str, Any]


class Damaged(Exception):
    """The message says what is wrong with a checkpoint."""


def step_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}"


def base_folder(run: Path) -> Path:
    """What all of a run's checkpoints share: the frozen weights, the model's config and its tokenizer."""
    return run / "base"


def base_of(checkpoint: Path) -> Path:
    return base_folder(checkpoint.parents[1])


def saved_steps(run: Path) -> list[int]:
    """The steps that have a checkpoint, newest first."""
    names = (path.name for path in (run / "checkpoints").glob("step-*"))
    return sorted((int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name)), reverse=True)


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": sha256_of(path)}


def write(folder: Path, content: Manifest) -> None:
    manifest = json.loads(json.dumps({"format": FORMAT} | content))
    replace_text(folder / NAME, json.dumps(manifest | {"sha256": _checksum(manifest)}, indent=1))


def commit(draft: Path, folder: Path, content: Manifest, files: dict[str, Any]) -> None:
    """Make the hidden `draft` the folder, by one rename. `files` describes those that are on disk already."""
    for path in draft.rglob("*"):
        if path.is_file() and (name := path.relative_to(draft).as_posix()) not in files:
            flush(path)
            files = files | {name: describe_file(path)}
    write(draft, content | {"files": files})
    flush(draft)
    if folder.exists():  # only the base of a run that never saved a step
        shutil.rmtree(folder.rename(partial(folder.with_suffix(".old"))))
    draft.rename(folder)
    flush(folder.parent)


def read(folder: Path) -> Manifest:
    return migration.of_manifest(read_as_written(folder))


def read_as_written(folder: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((folder / NAME).read_bytes())
        intact = manifest.pop("sha256") == _checksum(manifest)
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise Damaged(f"{NAME} is cut short or changed")
    if manifest["format"] > FORMAT:
        raise Refusal(f"{folder} has format {manifest['format']}, and this samestep reads up to {FORMAT}. Upgrade it.")
    return manifest


def verify(folder: Path, part: int = 0, parts: int = 1, *, weights: bool = True) -> Manifest:
    """The manifest, if every `parts`-th file is as it was written. Ranks share the work that way."""
    manifest = read(folder)
    for name, expected in sorted(manifest["files"].items())[part::parts]:
        if not (folder / name).is_file():
            raise Damaged(f"{name} is missing")
        if (size := (folder / name).stat().st_size) != expected["bytes"]:
            raise Damaged(f"{name} has {size} bytes of {expected['bytes']}")
        if (weights or not name.endswith(".safetensors")) and describe_file(folder / name) != expected:
            raise Damaged(f"{name} does not match its checksum")
    return manifest


def holds_only_its_own(folder: Path) -> bool:
    """Whether samestep wrote the folder and all that is in it, so that it may delete it."""
    try:
        own = {NAME, *read(folder)["files"]}
    except (Damaged, OSError):
        return False
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    return found <= own and not folder.is_symlink()


def _checksum(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def newest_manifest(run: Path) -> Manifest:
    """The newest manifest that can be read, or an empty one."""
    for step in saved_steps(run):
        with contextlib.suppress(Damaged):
            return read(step_folder(run, step))
    return {}


def config_of(stored: Manifest) -> Config:
    """The one that a checkpoint was trained with."""
    return typed.build(Config, stored["config"])
