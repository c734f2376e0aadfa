"""The options of every command that takes a model."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import graphkiln
from graphkiln.errors import InputError

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A TensorFlow model, or a built engine.")]
Options = dict[str, Any]
"""Keywords for `graphkiln.load`."""

SAMPLES_HELP = "An .npz keyed by input name, an .npy, a folder of pictures, TFRecords, a warm-up file or JSON requests."
SamplesPath = Annotated[Path | None, typer.Option(help=SAMPLES_HELP)]
Scaling = Annotated[str | None, typer.Option(help="For pictures as floats: 0..255, 0..1, -1..1, torch or caffe.")]
Resize = Annotated[str, typer.Option(help="For pictures: stretch, or crop to the centre.")]
CalibrationPath = Annotated[Path | None, typer.Option(help="An earlier build's calibration file, or engine.")]
MaxError = Annotated[float | None, typer.Option(help="Numeric error. By default, the precision's own.")]
Force = Annotated[bool, typer.Option("--force", help="Go on past a finding or a failed verification.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _model_options(
    inputs: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Input nodes or signature keys.")] = None,
    outputs: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="Output nodes or signature keys.")] = None,
    signature: Annotated[str | None, typer.Option(help="The SavedModel's signature.")] = None,
    tags: Annotated[list[str] | None, typer.Option(metavar="NAMES", help="The SavedModel's tag set.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    backend: Annotated[str | None, typer.Option(help="tensorrt: use it on the GPU, and not our kernels.")] = None,
    precision: Annotated[str, typer.Option(help="auto, fp32, tf32, fp16, bf16, int8 or fp8.")] = "auto",
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SHAPE", help="An input's sizes, as in image=1..64x299x299x3.")
    ] = None,
    moving_averages: Annotated[
        bool, typer.Option("--moving-averages", help="Take a checkpoint's averaged weights.")
    ] = False,
    op_library: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A library or module of custom ops. This runs its code.")
    ] = None,
) -> Options:
    for library in op_library or ():
        graphkiln.load_op_library(library)
    return {
        "inputs": _names(inputs),
        "outputs": _names(outputs),
        "signature": signature,
        "tags": _names(tags),
        "device": _device(device, backend),
        "precision": precision,
        "shapes": dict(map(_named_shape, shape)) if shape else None,
        "moving_averages": moving_averages,
    }


def takes_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the shared options. They reach it as its parameter `options`."""
    shared = inspect.signature(_model_options).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        options = _model_options(**{name: given.pop(name) for name in shared})
        command(**given, options=options)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _device(device: str, backend: str | None) -> str:
    if backend not in (None, "tensorrt"):
        raise InputError(f"Unknown back end {backend!r}. Choose 'tensorrt', or leave it out for graphkiln's own.")
    if backend and device not in ("auto", "cuda"):
        raise InputError(f"TensorRT runs on the GPU, so it cannot have the device {device!r}.")
    return backend or device


def _names(given: list[str] | None) -> list[str] | None:
    """An option may be repeated, or hold several names with commas between."""
    return [name.strip() for text in given for name in text.split(",") if name.strip()] if given else None


def _named_shape(text: str) -> tuple[str, str]:
    name, _, shape = text.rpartition("=")
    if not name:
        raise InputError(f"Cannot read --shape {text}. Name the input, as in --shape image=1..64x299x299x3.")
    return name, shape
