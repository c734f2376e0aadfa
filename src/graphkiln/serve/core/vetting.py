"""Keeps wrong answers from being served: those of a broken model, or of an engine that differs from its model."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from graphkiln.engine import Engine
from graphkiln.engine.file import is_engine
from graphkiln.errors import ModelError
from graphkiln.formats.locate import locate
from graphkiln.runtime.devices import has_driver
from graphkiln.serve.files.cache import load_engine
from graphkiln.serve.files.mirror import with_urls
from graphkiln.serve.settings import Settings
from graphkiln.verify import screen

T = TypeVar("T")

log = logging.getLogger(__name__)


def vetted_engine(path: Path, options: Mapping[str, Any], settings: Settings, prepare: Callable[[Engine], T]) -> T:
    """What `prepare` makes of a model's engine, unless that is not fit to be served."""
    # On the CPU in FP32, the engine would be compared with next to itself. A built one was compared as it was built.
    is_plain = not uses_gpu(options) and options.get("precision") not in ("fp16", "bf16")
    verifies = settings.verify and not is_plain and not is_engine(locate(path))

    def vet(engine: Engine) -> T:
        findings = engine.report.findings if engine.report else screen(engine)
        faults = [f"The model is broken: {each}" for each in findings if each.certain]
        if verifies and engine.report and (failed := [each for each in engine.report.measures if not each.passed]):
            advice = "`graphkiln build` names the node, and can mix precisions."
            faults.append(f"In {engine.precision} it does not give the model's answers: {failed[0]}. {advice}")
        if faults and not settings.force:
            raise ModelError(f"{faults[0]} To serve it all the same, give --force.")
        for doubt in [*faults, *(each for each in findings if not each.certain)]:
            log.warning("%s may give wrong answers. %s", with_urls(str(path)), doubt)
        return prepare(engine)

    return load_engine(path, options, vet, settings.cache_dir, verifies)


def uses_gpu(options: Mapping[str, Any]) -> bool:
    return has_driver() if options["device"] == "auto" else options["device"] != "cpu"
