"""Where a Hugging Face model's files are, loading them, and whether they are those that its run began with."""

import contextlib
import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from samestep.configs import Refusal
from samestep.configs.schema import Model
from samestep.data import cache
from samestep.data.hub import ModelFiles, weight_files
from samestep.trainer.models.restored import Restored

ADAPTER = "adapter_config.json"
_EXTRAS = {"fugashi": "fugashi unidic-lite ipadic", "unidic_lite": "unidic-lite", "google": "protobuf"}
_ORIGIN = "origin.json"


class Pretrained(ModelFiles):
    """A folder or a hub repository that holds a model, or an adapter for another one."""

    @cached_property
    def base(self) -> "Pretrained | None":
        """The model that this adapter is for. None if it is a whole model."""
        if not (file := self.folder() / ADAPTER).exists():
            return None
        adapter = json.loads(file.read_bytes())
        if (name := adapter.get("base_model_name_or_path")) in (None, "", self.name):
            raise Refusal(f"{self.name} holds an adapter. Set base_model_name_or_path in {file} to its base model.")
        return Pretrained(name, adapter.get("revision"), self.remote_code, f"The base model in {file}")

    @property
    def root(self) -> "Pretrained":
        """The whole model beneath any adapters."""
        return self.base.root if self.base else self

    def holding(self, *files: str) -> "Pretrained":
        """An adapter takes from its base model what it lacks itself."""
        lacks = self.base and not any((self.folder() / file).exists() for file in files)
        return self.base.holding(*files) if self.base and lacks else self

    @cached_property
    def is_in_4_bits(self) -> bool:
        """Whether the whole model was published quantised by bitsandbytes."""
        file = self.root.folder() / "config.json"
        settings = (json.loads(file.read_bytes()) if file.exists() else {}).get("quantization_config") or {}
        if settings.get("quant_method", "bitsandbytes") != "bitsandbytes" or not settings:
            return False
        if not settings.get("load_in_4bit") or settings.get("bnb_4bit_quant_type") != "nf4":
            raise Refusal(
                f"{self.root.name} is quantised by bitsandbytes, but not as NF4. Name the model that it was "
                "quantised from, and set model.frozen_dtype=nf4."
            )
        return True

    def weight_paths(self) -> list[Path]:
        folder = self.folder(weights=True)
        return [folder / name for name in weight_files(folder)]

    def download(self) -> None:
        self.folder(weights=True)
        if self.base:
            self.base.download()

    def load(self, kind: Any, *, weights: bool = False, **arguments: Any) -> Any:
        folder = self.folder(weights=weights)
        with plain_errors(self.name), download_bars_only():
            return kind.from_pretrained(folder, trust_remote_code=self.remote_code, **arguments)

    def reference(self, *, pinned: bool = True) -> dict[str, Any]:
        """The name and the revision under which anyone finds these very files."""
        if (local := Path(self.name).expanduser()).is_dir():
            return {"name": str(local.resolve()), "revision": None}
        return {"name": self.name, "revision": self.folder().name if pinned else self.revision}

    def checksum(self) -> str:
        """A checksum of the weights, wherever they lie."""
        own = list(map(cache.remembered_sha256, self.weight_paths()))
        return cache.key_of(own, self.base and self.base.checksum())


@contextlib.contextmanager
def plain_errors(source: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Refusal(f"model.name is {source}, which needs a package that is missing: {_install(error)}") from None
    except StrictDataclassError as error:
        raise Refusal(
            f"transformers rejects a value in the config of {source}: {str(error.__cause__ or error).rstrip('.')}. "
            "Set it right in model.config, where 1 is an int, and 1.0 and 1e3 are floats."
        ) from None
    except (OSError, ValueError, SafetensorError) as error:
        cause = f"cannot be loaded: {str(error).strip().splitlines()[0]}"
        if "trust_remote_code" in str(error):
            cause = "needs Python code of its own: read that, and if you trust it set model.remote_code=true."
        raise Refusal(f"model.name is {source}, which {cause}") from None


def _install(error: ImportError) -> str:
    """transformers words these errors in many ways, and often replaces the one that names the module."""
    module = error.name or getattr(error.__context__, "name", None)
    named = re.search(r"(?:pip install|to install|requires the) ([\w.-]+)", str(error))
    package = (module or (named[1] if named else "")).partition(".")[0].lower()
    return f"pip install {_EXTRAS.get(package, package)}" if package else " ".join(str(error).split())


@contextlib.contextmanager
def download_bars_only() -> Iterator[None]:
    """Those come from the hub's library. transformers' own would be drawn by every rank."""
    hook = transformers.logging.set_tqdm_hook
    before = hook(lambda factory, arguments, options: factory(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        hook(before)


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
        origin = files.base and _read_origin(files.folder())
        if origin and origin["base"]["sha256"] != files.root.checksum():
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
