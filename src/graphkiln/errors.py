"""The errors that a user can cause, and help with wording them."""

import difflib
import shlex
import sys
from collections.abc import Collection, Iterable


class GraphkilnError(Exception):
    """Base of every error that a user can cause."""


class ModelError(GraphkilnError):
    """A model's files are missing or damaged, or it lacks what was asked of it."""


class UnsupportedError(ModelError):
    """The model is sound, but uses something that graphkiln does not handle."""


class AmbiguityError(ModelError):
    """The model can be used in several ways, and the caller must choose."""


class InputError(GraphkilnError):
    """The arrays or options given do not fit the model."""


class VerificationError(GraphkilnError):
    """A build found that the model is not healthy, or that the engine does not give its answers."""


class DeviceError(GraphkilnError):
    """The device that was asked for is missing, or cannot do the work."""


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Names quoted for a message, cut short after `limit`."""
    names = list(names)
    shown = ", ".join(map(repr, names[:limit])) or "none"
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def counted(things: Collection[object], noun: str) -> str:
    return f"{len(things):,} {noun}{'' if len(things) == 1 else 's'}"


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence offering the known names nearest to a mistyped one, or nothing."""
    nearest = difflib.get_close_matches(name, known, n=3)
    nearest = nearest or [other for other in known if other.endswith(f"/{name}")][:3]
    return f" Did you mean {listing(nearest)}?" if nearest else ""


def install_command(extra: str) -> str:
    """The command that adds an extra to this environment, with the tool that installed graphkiln.

    It names the extra's own packages. graphkiln is on no index, and the wheel or clone that it came from may be gone.
    """
    from importlib.metadata import distribution

    from packaging.requirements import Requirement

    installed = distribution("graphkiln")
    packages = [
        str(each).partition(";")[0].strip()
        for each in map(Requirement, installed.requires or ())
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""})
    ]
    if (installed.read_text("INSTALLER") or "").strip() == "uv":  # whose environments have no pip
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
