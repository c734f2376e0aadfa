"""TensorRT 10 and 11 and TensorRT-RTX share one API under two names. This finds whichever is installed."""

import functools
import importlib
import importlib.util
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln.errors import DeviceError, InputError, install_command, listing

_TITLES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_OLDEST = 10

log = logging.getLogger(__name__)
_listeners: dict[object, list[str]] = {}


@functools.cache
def module() -> Any:
    if not (name := next(filter(importlib.util.find_spec, _TITLES), None)):
        raise DeviceError(f"TensorRT is not installed. Add it with: {install_command('tensorrt')}")
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise DeviceError(f"{_TITLES[name]} is installed, but does not load: {error}.") from None
    if int(trt.__version__.partition(".")[0]) < _OLDEST and name == "tensorrt":
        raise DeviceError(f"TensorRT {trt.__version__} is too old. Install {_OLDEST} or later.")
    return trt


def title() -> str:
    return f"{_TITLES[module().__name__]} {module().__version__}"


def _builds_for_other_cards() -> bool:
    return hasattr(module(), "ComputeCapability")


def default_cards() -> str:
    return "the cards that it supports by default" if _builds_for_other_cards() else "this machine's card"


def capability_named(text: str | None) -> Any:
    """The library's constant for `7.5`."""
    trt = module()
    if text is None:
        return None
    if not _builds_for_other_cards():
        raise InputError(f"{title()} builds only for the card that it runs on. Leave out --compute-capability.")
    members = trt.ComputeCapability.__members__.items()
    known = {f"{name[2:-1]}.{name[-1]}": value for name, value in members if name.startswith("SM")}
    if text not in known:
        raise InputError(f"{title()} builds for the compute capabilities {listing(known)}, and not for {text!r}.")
    return known[text]


@functools.cache
def logger() -> Any:
    """TensorRT keeps the first one that it is given for the life of the process."""
    trt = module()

    def on_message(_: Any, severity: Any, message: str) -> None:
        log.debug("%s", message)
        if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
            for heard in list(_listeners.values()):
                heard.append(message)

    return type("Logger", (trt.ILogger,), {"log": on_message})()


@contextmanager
def errors() -> Iterator[list[str]]:
    """TensorRT's calls return only success or failure. This gathers the reasons that it logs."""
    _listeners[key := object()] = []
    try:
        yield _listeners[key]
    finally:
        del _listeners[key]


def reason(errors: Sequence[str]) -> str:
    return re.sub(r"\s+", " ", " ".join(errors[:2]))[:600].strip().rstrip(".") or "it gives no reason"
