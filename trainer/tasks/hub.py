"""Loading from a model's folder, with one plain sentence where that fails."""

import contextlib
from collections.abc import Iterator

import transformers
from safetensors import SafetensorError

from samestep.configs.errors import Refusal


@contextlib.contextmanager
def plain_errors(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = f"cannot be loaded: {str(error).strip().splitlines()[0]}"
        if "trust_remote_code" in str(error):
            cause = "needs Python code of its own: read that, and if you trust it set model.remote_code=true."
        raise Refusal(f"model.name is {source}, which {cause}") from None


@contextlib.contextmanager
def download_bars_only() -> Iterator[None]:
    """Those come from the hub's library. transformers' own would be drawn by every rank."""
    hook = transformers.logging.set_tqdm_hook
    before = hook(lambda factory, arguments, options: factory(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        hook(before)
