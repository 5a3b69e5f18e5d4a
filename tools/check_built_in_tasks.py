"""A lint rule: built-in tasks use no private member of the classes that users build on.

import-linter sees to it that they import only `samestep.tasks`.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILT_IN = [path for kind in ("text", "audio", "vision") for path in (ROOT / "trainer/tasks" / kind).glob("*.py")]
OFFERED = [
    *{*ROOT.glob("trainer/tasks/**/*.py")} - {*BUILT_IN},
    ROOT / "data/readers/row.py",
    ROOT / "data/sources/prepared.py",
]


def private_members(path: Path) -> Iterator[tuple[str, int]]:
    """Those that the file defines in a class, reads or sets, each with its line."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        found = [(node.attr, node.lineno)] if isinstance(node, ast.Attribute) else []
        for member in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(member, ast.FunctionDef):
                found.append((member.name, member.lineno))
            elif isinstance(member, ast.Assign | ast.AnnAssign):
                names = (name for name in ast.walk(member) if isinstance(name, ast.Name))
                found += [(name.id, name.lineno) for name in names if isinstance(name.ctx, ast.Store)]
        yield from ((name, line) for name, line in found if name.startswith("_") and not name.endswith("__"))


def faults(paths: list[Path]) -> list[str]:
    private = {name for path in OFFERED for name, _ in private_members(path)}
    uses = ((path, name, line) for path in paths for name, line in private_members(path) if name in private)
    return [
        f"{path}:{line}: {name} is private to samestep, so a built-in task may not use it" for path, name, line in uses
    ]


if __name__ == "__main__":
    sys.exit("\n".join(faults(BUILT_IN)) or None)
