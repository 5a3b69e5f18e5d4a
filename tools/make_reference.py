"""Write the parts of the manual that follow from the code: docs/config.md's tables, and the table of flags.

Usage: python tools/make_reference.py
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samestep.configs import familiar, yaml_text
from samestep.configs.schema import Config
from samestep.configs.typed import describe, leaves
from samestep.trainer import tasks

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- tools/make_reference.py writes the rest of this page. -->\n"


def table(head: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def settings_table(settings: Iterable[tuple[str, Any, dataclasses.Field[Any]]]) -> str:
    def row(key: str, kind: Any, field: dataclasses.Field[Any]) -> list[str]:
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        is_list = isinstance(default, list | tuple)
        shown = json.dumps(default) if is_list else yaml_text.write([default]).removeprefix("- ").strip()
        return [f"`{key}`", describe(kind), f"`{shown}`", field.metadata["meaning"]]

    return table(["Key", "Takes", "Default", "Meaning"], itertools.starmap(row, settings))


def config_reference() -> str:
    sections: dict[str, list[Any]] = {}
    for leaf in leaves(Config):
        sections.setdefault(leaf[0].partition(".")[0] if "." in leaf[0] else "Top level", []).append(leaf)
    for name in tasks.BUILT_IN:
        if options := tasks.find(name).Options:
            sections[f"options of {name}"] = list(leaves(options, "options."))
    return "".join(f"\n## {name}\n\n{settings_table(settings)}" for name, settings in sections.items())


def flag_reference() -> str:
    uses: dict[str, list[str]] = {}
    needless = {flag: f"Not needed: {why}" for flag, why in familiar.NEEDLESS.items()}
    for flag, use in (
        {flag: f"`{key}`" for flag, key in familiar.RENAMED.items()} | familiar.CONVERTED | needless
    ).items():
        uses.setdefault(use, []).append(f"`{flag}`")
    return "\n" + table(["There", "Here"], ([", ".join(flags), use] for use, flags in uses.items()))


def pages() -> dict[Path, str]:
    parts = {DOCS / "config.md": config_reference(), DOCS / "migration.md": flag_reference()}
    return {path: path.read_text("utf-8").partition(MARK)[0] + MARK + part for path, part in parts.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
