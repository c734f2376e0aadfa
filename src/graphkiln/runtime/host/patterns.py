"""Regular expressions, by RE2 as in TensorFlow: the same dialect, and time that is linear in the text."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkiln.errors import InputError
from graphkiln.ir.host import runs
from graphkiln.runtime.host.arrays import each, quoted, scalar

_WHOLE_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


@runs("RegexFullMatch", folds=True, prepares=True)
def full_match(_: object, known: np.ndarray | None) -> Callable[..., np.ndarray]:
    ready = None if known is None else _compiled(known)

    def run(x: np.ndarray, pattern: np.ndarray) -> np.ndarray:
        regex = ready or _compiled(pattern)
        return each(lambda text: regex.fullmatch(text) is not None, x, bool)

    return run


@runs("RegexReplace", folds=True, prepares=True)
def replace(_: object, known: np.ndarray | None, __: object, *, everywhere: int) -> Callable[..., np.ndarray]:
    ready = None if known is None else _compiled(known)

    def run(x: np.ndarray, pattern: np.ndarray, rewrite: np.ndarray) -> np.ndarray:
        regex = ready or _compiled(pattern)
        template = _template(scalar(rewrite, "rewrite"), regex.groups)
        return each(lambda text: _replaced(text, regex, template, everywhere), x)

    return run


def _compiled(pattern: np.ndarray) -> Any:
    import re2

    text, options = scalar(pattern, "pattern"), re2.Options()
    options.log_errors = False
    try:
        return re2.compile(text, options)
    except re2.error as error:
        raise InputError(f"the pattern {quoted(text)} is not valid: {quoted(error.args[0])}") from None


def _template(rewrite: bytes, groups: int) -> list[bytes | int]:
    """Literal text, and the numbers of groups."""
    parts: list[Any] = re.split(rb"\\(.?)", rewrite, flags=re.DOTALL)
    if not all(part == b"\\" or (part.isdigit() and int(part) <= groups) for part in parts[1::2]):
        raise InputError(f"the rewrite {quoted(rewrite)} may escape only a backslash, or a group from 0 to {groups}")
    parts[1::2] = [int(part) if part.isdigit() else part for part in parts[1::2]]
    return parts


def _replaced(text: bytes, regex: Any, template: list[bytes | int], everywhere: int) -> bytes:
    """The binding's own `sub` has Python's rule for empty matches. RE2 allows none straight after another match."""
    pieces, copied, at, last_end = [], 0, 0, -1
    while at <= len(text) and (match := regex.search(text, at)):
        start, at = match.span()
        if start == at == last_end:
            at += len(character[0]) if (character := _WHOLE_CHARACTER.match(text, at)) else 1
            continue
        pieces.append(text[copied:start])
        pieces += [part if isinstance(part, bytes) else match[part] or b"" for part in template]
        copied = last_end = at
        if not everywhere:
            break
    return b"".join([*pieces, text[copied:]])
