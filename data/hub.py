"""Files from the Hugging Face hub, as a local folder.

A name is resolved to a commit once, with one request, and then stays pinned to it. What is pinned and in the local
cache loads without any request, so ranks and SLURM jobs that are handed the pins need no internet.
"""

import contextlib
import errno
import json
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from samestep.compat.attributes import replaced
from samestep.configs import Refusal

log = logging.getLogger(__name__)

PINS_VARIABLE = "SAMESTEP_HUB_PINS"

#: What this process has resolved, or was handed: the commit of each model, and "cached" for each dataset.
pins: dict[str, str] = json.loads(os.environ.get(PINS_VARIABLE) or "{}")

_TIMEOUT = 10  # seconds, for a firewall that drops packets
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = (  # in the order in which the libraries look for them
    *("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin"),
    *("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
_SMALL_FILES = (  # configs, tokenizers and processors
    *(".json", ".txt", ".jinja", ".npy"),
    *(".model", ".spm", ".tiktoken", ".codes", ".bpe", ".vocab", ".tokenizer"),
)
_CAUSES = {
    "GatedRepoError": "is gated: accept its terms on its page, then run `hf auth login` or export HF_TOKEN.",
    "RevisionNotFoundError": "has no such revision: check model.revision.",
    "RepositoryNotFoundError": "is no folder, and no model on the hub: check the spelling, or log in if it is private.",
    "HFValidationError": "is no folder, and no name of the form OWNER/MODEL.",
}
_UNREACHABLE = (
    "is not on this machine in full, and the hub cannot be reached or refuses it: check the spelling, or run "
    "`hf download` for it on a machine with internet that shares this one's HF_HOME."
)


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder, or its repository on the hub."""

    name: str
    revision: str | None = None
    remote_code: bool = False  # whether its own Python code may be downloaded and run
    role: str = "model.name"  # what named it, for messages
    subfolders: tuple[str, ...] = ("",)  # the model is in the first of these that has a config

    def folder(self, *, weights: bool = False) -> Path:
        """Where the config, the tokenizer and, if asked for, the weights are."""
        if (local := Path(self.name).expanduser()).is_dir():
            return self._within(local) or local
        if self._key in pins and (folder := self._cached(pins[self._key], weights)):
            return folder
        try:
            return self._download(weights)
        except Refusal:
            raise
        except Exception as error:  # which errors a request raises depends on the hub library's HTTP client
            if not (folder := self._cached(pins.get(self._key, self.revision), weights)):
                raise Refusal(f"{self.role} is {self.name}, which {_cause(error)}") from None
            log.info("The hub did not answer for %s, so the copy in the local cache is used.", self.name)
            return folder

    def file(self, name: str) -> Path | None:
        """A file that not every use of the model needs, such as one language's adapter. None if there is none."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        if (path := self.folder() / name).is_file() or Path(self.name).expanduser().is_dir():
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, revision=pins[self._key]))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            raise Refusal(f"{self.role} is {self.name}, whose file {name} {_cause(error)}") from None

    @property
    def _key(self) -> str:
        name = f"{self.name}@{self.revision}" if self.revision else self.name
        return f"{name} with code" if self.remote_code else name

    def _within(self, root: Path) -> Path | None:
        folders = (root / subfolder for subfolder in self.subfolders)
        return next((folder for folder in folders if any((folder / name).is_file() for name in _CONFIGS)), None)

    def _cached(self, revision: str | None, weights: bool) -> Path | None:
        """The folder in the local cache, if it is complete. Its commit is then pinned."""
        root = self._snapshot(revision)
        if not root or not (folder := self._within(root)) or (weights and not _has_weights(folder)):
            return None
        pins[self._key] = root.name
        return folder

    def _snapshot(self, revision: str | None) -> Path | None:
        from huggingface_hub import snapshot_download

        with contextlib.suppress(OSError, ValueError):
            return Path(snapshot_download(self.name, revision=revision, local_files_only=True, allow_patterns=[]))
        return None

    def _download(self, weights: bool) -> Path:
        from huggingface_hub import HfApi, snapshot_download

        revision = pins.get(self._key, self.revision)
        info = HfApi().model_info(self.name, revision=revision, timeout=_TIMEOUT)
        paths = [PurePosixPath(file.rfilename) for file in info.siblings or ()]
        configs = [PurePosixPath(subfolder, name) for subfolder in self.subfolders for name in _CONFIGS]
        homes = [config.parent for config in configs if config in paths]
        if not homes:
            raise Refusal(f"{self.role} is {self.name}, which has no {_CONFIGS[0]}, so transformers cannot load it.")
        home = homes[0]

        def fetch(names: Collection[str]) -> Path:
            files = [str(home / name) for name in names]
            if (root := self._snapshot(info.sha)) and all((root / file).is_file() for file in files):
                return root
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=files))

        folders = home, home / "additional_chat_templates"
        names = [str(path.relative_to(home)) for path in paths if path.parent in folders]
        root = fetch([name for name in names if name.endswith((*_SMALL_FILES, *[".py"] * self.remote_code))])
        revision = pins[self._key] = root.name
        if weights:
            fetch(weight_files(root / home, names))
        return root / home


def weight_files(folder: Path, available: Collection[str] = ()) -> list[str]:
    """The names of a folder's weight files, of one format only. Many repositories hold the same weights in several."""
    first = next((name for name in _WEIGHTS if name in (available or os.listdir(folder))), None)
    if first and first.endswith(".json"):
        return sorted(set(json.loads((folder / first).read_bytes())["weight_map"].values()))
    return [first] if first else []


def _has_weights(folder: Path) -> bool:
    """Whether the folder has its weights in the format that would be loaded."""
    files = weight_files(folder)
    return bool(files) and all((folder / name).is_file() for name in files)


def _cause(error: BaseException) -> str:
    link: BaseException | None = error
    while link:
        if type(link).__name__ in _CAUSES:
            return _CAUSES[type(link).__name__]
        if isinstance(link, OSError) and link.errno in (errno.EACCES, errno.ENOSPC, errno.EROFS, errno.EDQUOT):
            return f"cannot be stored: {link}. Make room, or set HF_HOME to another folder."
        link = link.__cause__ or link.__context__
    detail = "".join(str(error).strip().splitlines()[:1])
    return f"{_UNREACHABLE} ({type(error).__name__}: {detail})"


def load_dataset(name: str, config: str | None) -> Any:
    """`datasets.load_dataset`, from its cache alone where the dataset is pinned or the hub does not answer."""
    import datasets

    key = f"hf:{name}:{config or ''}"
    dataset = None
    if key in pins:
        with contextlib.suppress(ConnectionError), _offline():  # this node may have a cache of its own
            dataset = datasets.load_dataset(name, config)
    if dataset is None:
        with contextlib.nullcontext() if os.path.isdir(name) or _answers(name) else _offline():
            dataset = datasets.load_dataset(name, config)
    pins[key] = "cached"
    return dataset


def _answers(dataset: str) -> bool:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    try:
        HfApi().dataset_info(dataset, timeout=_TIMEOUT)
    except Exception as error:
        return isinstance(error, HfHubHTTPError)
    return True


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Both libraries read HF_HUB_OFFLINE when they are imported."""
    import datasets
    from huggingface_hub import constants

    with replaced(constants, "HF_HUB_OFFLINE", True), replaced(datasets.config, "HF_HUB_OFFLINE", True):
        yield
