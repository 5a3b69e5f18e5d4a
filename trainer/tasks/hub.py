"""Loading from the hub or from a folder, with one plain sentence where that fails."""

import contextlib
import os
from collections.abc import Iterator

import transformers
from safetensors import SafetensorError

from samestep.configs.errors import Refusal

_CAUSES = {
    "GatedRepoError": "is gated: accept its terms on its page, then run `hf auth login` or export HF_TOKEN.",
    "RepositoryNotFoundError": "is no folder, and no model on the hub: check the spelling, or log in if it is private.",
    "HFValidationError": "is no folder, and no name of the form OWNER/MODEL.",
    "LocalEntryNotFoundError": "is not on this machine, and the hub cannot be reached: check the spelling, or run "
    "`hf download` for it on a machine with internet that shares this one's HF_HOME.",
}


@contextlib.contextmanager
def plain_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise Refusal(f"model.name is {source}, which {_cause(error, source)}") from None


def _cause(error: BaseException, source: str) -> str:
    if "trust_remote_code" in str(error):
        return "needs Python code of its own: read that, and if you trust it set model.remote_code=true."
    link: BaseException | None = error
    while link and not os.path.isdir(source):
        if type(link).__name__ in _CAUSES:
            return _CAUSES[type(link).__name__]
        link = link.__cause__ or link.__context__
    return f"cannot be loaded: {str(error).strip().splitlines()[0]}"


@contextlib.contextmanager
def download_bars_only() -> Iterator[None]:
    """Those come from the hub's library. transformers' own would be drawn by every rank."""
    hook = transformers.logging.set_tqdm_hook
    before = hook(lambda factory, arguments, options: factory(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        hook(before)
