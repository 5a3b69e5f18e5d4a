"""Which pretrained weights a model starts from, and whether they are still those that its run began with."""

import json
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.configs import Refusal
from samestep.configs.schema import Model
from samestep.trainer.models.files import Pretrained
from samestep.trainer.models.restored import Restored

_ORIGIN = "origin.json"


class Provenance:
    """`restored()` gives the run's own files once it has any. From then on they stand for those of `model.name`."""

    def __init__(self, settings: Model, restored: Callable[[], Restored | None]) -> None:
        self.settings, self._restored = settings, restored

    @property
    def restored(self) -> Restored | None:
        return self._restored()

    @cached_property
    def named(self) -> Pretrained:
        """What `model.name` points to."""
        if (name := self.settings.name) is None:
            raise Refusal("model.name is not set. Give a hub id or a folder.")
        return Pretrained(Path(name).expanduser().as_posix(), self.settings.revision, self.settings.remote_code)

    @property
    def files(self) -> Pretrained:
        """Where the config and the tokenizer come from."""
        if self.restored is None:
            return self.named
        return Pretrained(str(self.restored.folder), remote_code=self.settings.remote_code)

    @cached_property
    def origin(self) -> dict[str, Any] | None:
        """Checksums of the weights that the run began with. An export need not have them."""
        if self.restored is None:
            base = self.named.root.reference() | {"sha256": self.named.root.checksum()}
            return {"sha256": self.named.checksum(), "base": base}
        return _read_origin(self.restored.folder)

    def has_same_weights(self) -> bool:
        try:
            return self.origin is not None and self.origin["sha256"] == self.named.checksum()
        except Refusal:
            return False

    def check_adapter(self, way_out: str) -> None:
        """Refuse an adapter whose base model has changed."""
        files = self.files
        if (
            files.base
            and (origin := _read_origin(files.folder()))
            and origin["base"]["sha256"] != files.root.checksum()
        ):
            raise Refusal(
                f"The adapter {files.name} was trained on other weights than {files.root.name} has now. "
                f"Restore those weights, or {way_out}."
            )

    def base_of_adapter(self) -> dict[str, Any]:
        """The name and the revision that an exported adapter gives for its base model."""
        if Path(self.named.name).is_dir() and self.has_same_weights():  # it may have moved
            return self.named.root.reference()
        return self.origin["base"] if self.origin else self.named.reference(pinned=False)

    def save_origin(self, folder: Path) -> None:
        if self.origin:
            (folder / _ORIGIN).write_text(json.dumps(self.origin))

    def save_code(self, folder: Path) -> None:
        if self.files.remote_code:
            for code in self.files.root.folder().glob("*.py"):
                shutil.copyfile(code, folder / code.name)


def _read_origin(folder: Path) -> dict[str, Any] | None:
    file = folder / _ORIGIN
    return dict(json.loads(file.read_bytes())) if file.exists() else None
