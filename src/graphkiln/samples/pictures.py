"""Picture files as a model's input."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.signature import STRING, ShapeRange, TensorSpec

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
RESIZES = ("stretch", "crop")

_KEPT_BY_CROP = 0.875  # of the shorter side, as ImageNet models are evaluated
_CHANNEL_COUNTS = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Scaling:
    """From bytes to what a network was trained on."""

    shift: float | tuple[float, ...]
    unit: float | tuple[float, ...]
    reverses_channels: bool = False

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        scaled = (pixels - np.array(self.shift, np.float32)) / np.array(self.unit, np.float32)
        return scaled[..., ::-1] if self.reverses_channels else scaled


SCALINGS = {
    "0..255": Scaling(0, 1),
    "0..1": Scaling(0, 255),
    "-1..1": Scaling(127.5, 127.5),
    "torch": Scaling((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "caffe": Scaling((123.68, 116.779, 103.939), 1, reverses_channels=True),
}


@dataclass(frozen=True)
class Pictures:
    """How the content of a picture file becomes the one input of a model."""

    specs: Mapping[str, TensorSpec]
    ranges: Mapping[str, ShapeRange]
    scaling: str | None = None
    resize: str = "stretch"

    def __post_init__(self) -> None:
        if self.scaling not in (None, *SCALINGS):
            raise InputError(f"Unknown scaling {self.scaling!r}. Choose from {listing(SCALINGS)}.")
        if self.resize not in RESIZES:
            raise InputError(f"Unknown resize {self.resize!r}. Choose from {listing(RESIZES)}.")

    def calls(self, files: Iterable[tuple[str, bytes]]) -> Iterator[dict[str, np.ndarray]]:
        """`files` has the name and content of each."""
        if len(self.specs) != 1:
            raise InputError(f"Pictures fill one input, but the model takes {listing(self.specs)}. Give an .npz.")
        [name] = self.specs
        return in_calls(self.specs, ({name: self.converted(name, *file)} for file in files))

    def converted(self, name: str, source: str, content: bytes) -> np.ndarray:
        """With no axis for the batch."""
        spec = self.specs[name]
        if spec.dtype == STRING:
            return np.array(content, STRING)
        if self.scaling is None and spec.dtype.kind not in "iu":
            raise InputError(
                f"Input {name!r} takes floats, and a model does not record how its pictures were scaled. "
                f"Choose one of {listing(SCALINGS)} with --scaling."
            )
        shape = self.ranges[name].largest if name in self.ranges else spec.shape
        axes = _axes(name, spec, shape)
        sizes = dict(zip(axes, shape or (), strict=False))
        pixels = self._pixels(source, content, sizes.get("W"), sizes.get("H"), sizes.get("C") or ("C" in axes) * 2 + 1)
        scaled = SCALINGS[self.scaling or "0..255"](pixels)
        if scaled.shape != pixels.shape or (spec.dtype.kind in "iu" and self.scaling not in (None, "0..255")):
            raise InputError(f"Input {name!r} is {spec}, which the scaling {self.scaling!r} does not suit.")
        return np.einsum(f"HWC->{axes.removeprefix('N')}", scaled).astype(spec.dtype)

    def _pixels(self, source: str, content: bytes, width: int | None, height: int | None, channels: int) -> np.ndarray:
        from PIL import Image

        try:
            with Image.open(io.BytesIO(content)) as opened:
                is_deep = opened.mode.startswith("I")  # Pillow would clip 16 bits to 8, and not scale them
                image = Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8)) if is_deep else opened
                image = image.convert(_CHANNEL_COUNTS[channels])
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise InputError(f"The picture {source} is damaged, too large, or not a picture.") from None
        size, box = (width or image.width, height or image.height), None
        if self.resize == "crop":
            zoom = min(image.width / size[0], image.height / size[1]) * _KEPT_BY_CROP
            left, top = (image.width - size[0] * zoom) / 2, (image.height - size[1] * zoom) / 2
            box = (left, top, image.width - left, image.height - top)
        return np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR, box)))


def _axes(name: str, spec: TensorSpec, shape: tuple[int | None, ...] | None) -> str:
    if shape is None:
        return "NHWC"
    if len(shape) == 4 and shape[3] in _CHANNEL_COUNTS:
        return "NHWC"
    if len(shape) == 4 and (shape[1] in _CHANNEL_COUNTS or shape[3] is None):
        return "NCHW" if shape[1] in _CHANNEL_COUNTS else "NHWC"
    if len(shape) == 3:
        return "HWC" if shape[2] in (1, 3) else "NHW"
    raise InputError(f"Input {name!r} is {spec}, which is not the shape of a picture. Give the samples as an .npz.")


def in_calls(specs: Mapping[str, TensorSpec], rows: Iterable[dict[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Single examples, each given the batch axis where the model takes one, and grouped if its size is fixed."""
    pending = []
    for row in rows:
        pending.append(row)
        shapes = {name: specs[name].shape for name in row}
        batched = {name: shape for name, shape in shapes.items() if shape is None or len(shape) > row[name].ndim}
        if len(pending) == max((shape[0] or 1 for shape in batched.values() if shape), default=1):
            stacked = {name: np.stack([each[name] for each in pending]) for name in batched}
            yield row | {name: _with_rank(array, batched[name]) for name, array in stacked.items()}
            pending = []
    if pending:
        raise InputError(f"The model takes a batch of a fixed size, and {len(pending)} of the samples are left over.")


def _with_rank(array: np.ndarray, shape: tuple[int | None, ...] | None) -> np.ndarray:
    """For a column of strings, [?, 1]."""
    return array.reshape(*array.shape, *[1] * (len(shape or ()) - array.ndim))
