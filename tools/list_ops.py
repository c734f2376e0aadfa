"""Write the tables at the end of docs/ops.md from the table of lowerings."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin

from graphkiln.ops import LOWERINGS

PAGE = Path(__file__).parents[1] / "docs/ops.md"
MARK = "<!-- tools/list_ops.py writes all that follows. -->"


def families():
    """A module is a family, and the first sentence of its docstring says which."""
    found = defaultdict(list)
    for op_type, lowering in sorted(LOWERINGS.items()):
        summary = sys.modules[lowering.function.__module__].__doc__.splitlines()[0]
        found[summary.split(". ")[0].split(": ")[0].removesuffix(".")].append(op_type)
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def narrowed_attributes():
    """Each attribute that takes fewer values here than in TensorFlow, with its ops."""
    from tensorflow.python.framework import op_def_registry

    found = defaultdict(list)
    for op_type, lowering in sorted(LOWERINGS.items()):
        for attr in getattr(op_def_registry.get(op_type), "attr", ()):
            keyword = lowering.attributes.get(attr.name)
            if keyword is None or get_origin(keyword.annotation) is not Literal:
                continue
            ours, theirs = get_args(keyword.annotation), {each.decode() for each in attr.allowed_values.list.s}
            if theirs - set(ours) or (not theirs and len(ours) == 1):
                found[attr.name, ours].append(op_type)
    return found


def code(words):
    return ", ".join(f"`{word}`" for word in words)


def page():
    lines = [
        PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK,
        "",
        "## Attributes with fewer values than in TensorFlow",
        "",
        "| Attribute | Values | Ops |",
        "|---|---|---|",
        *(f"| `{name}` | {code(values)} | {code(ops)} |" for (name, values), ops in narrowed_attributes().items()),
        "",
        "## All ops",
        "",
        f"There are {len(LOWERINGS)}.",
        "",
        "| Family | Ops |",
        "|---|---|",
        *(f"| {family} | {code(ops)} |" for family, ops in families().items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
