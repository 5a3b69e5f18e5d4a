"""The folder of an exported model. It may be a link, and may hold the user's own files, which all stay."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.data.cache import sha256_of
from samestep.trainer.checkpoint import disk, migration

_NOTE, CARD = "samestep.json", "README.md"


def read_note(folder: Path) -> dict[str, Any]:
    """`step` is the one exported, `latest` the run's newest at the time, and `files` has their checksums."""
    try:
        return dict(json.loads((folder / _NOTE).read_bytes()))
    except (OSError, ValueError):
        return {}


def holds_model(folder: Path) -> bool:
    patterns = ("*.safetensors", "*.bin", "*.pt", "*.pth", "config.json", _NOTE)
    return folder.is_file() or any(any(folder.glob(pattern)) for pattern in patterns)


def is_users(folder: Path, name: str) -> bool:
    """Whether the folder has a file of this name that a user has written or edited."""
    return (folder / name).is_file() and sha256_of(folder / name) != read_note(folder).get("files", {}).get(name)


def is_complete(folder: Path, note: dict[str, Any]) -> bool:
    """The caller reads `note` once, since another process may be writing the export."""
    return note.get("step") is not None and all((folder / name).exists() for name in {*note.get("files", ())} - {CARD})


def write(folder: Path, fill: Callable[[Path], None], facts: dict[str, Any]) -> None:
    """`fill` gets an empty folder, whose files then replace those of the last export. `facts` go into the note."""
    folder = folder.resolve()
    is_new = not folder.exists()
    draft = disk.partial(folder) if is_new else disk.partial(folder / "export")
    with disk.writing(folder):
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            fill(draft)
            paths = [path for path in draft.rglob("*") if not path.is_dir()]
            for path in paths:
                path.chmod(path.stat().st_mode | draft.stat().st_mode & 0o044)  # safetensors lets only its owner read
                disk.flush(path)
            files = {path.relative_to(draft).as_posix(): sha256_of(path) for path in paths}
            if not is_new:
                _move_in(draft, folder, files)
            note = facts | {"files": files}
            disk.replace_text((draft if is_new else folder) / _NOTE, json.dumps(note, indent=1))
            if is_new:
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _move_in(draft: Path, folder: Path, new: dict[str, Any]) -> None:
    note = read_note(folder)
    old = note.get("files", {})
    for name in old | new:
        if not (path := folder / name).is_file() or not path.resolve().parent.is_relative_to(folder):
            continue
        is_ours = migration.is_unlisted_export(note, path) or sha256_of(path) in (old.get(name), new.get(name))
        if not is_ours and name in new:
            disk.keep_as_users(path)
        elif is_ours and name not in new:
            path.unlink()
    # Until the next note, the folder is a mix of two exports.
    disk.replace_text(folder / _NOTE, json.dumps({"step": None, "files": new | old}))
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).replace(folder / name)
