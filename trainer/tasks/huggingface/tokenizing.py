"""What the cache and the export need to know of a tokenizer."""

import json
from pathlib import Path
from typing import Any

from samestep.data import cache


def settings_key(tokenizer: Any, folder: Path) -> str:
    """All that decides its tokens, and not where it lies."""
    plain = {
        name: value
        for name, value in vars(tokenizer).items()
        if isinstance(value, str | int | float) and not name.endswith(("_file", "_path", "verbose"))
    }
    if hasattr(tokenizer, "backend_tokenizer"):
        rules: Any = _as_loaded(tokenizer).backend_tokenizer.to_str()
    else:
        files = [folder / name for name in sorted(tokenizer.vocab_files_names.values())]
        rules = [json.dumps(tokenizer.get_vocab(), sort_keys=True), *map(cache.sha256_of, filter(Path.is_file, files))]
    template = getattr(tokenizer, "chat_template", None)
    return cache.key_of(type(tokenizer), plain, rules, tokenizer.special_tokens_map, template)


def save(tokenizer: Any, folder: Path) -> None:
    _as_loaded(tokenizer).save_pretrained(folder)


def _as_loaded(tokenizer: Any) -> Any:
    """A tokenizer keeps the truncation of its last call, and would save that."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    return tokenizer
