"""Picture files as a model's input."""

import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphkiln.errors import InputError, listing
from graphkiln.signature import STRING, ShapeRange, TensorSpec

if TYPE_CHECKING:
    from PIL.Image import Image

RESIZES = ("stretch", "crop")

# Pillow cannot read the last two. They are listed so that a phone's pictures are refused, and not passed over.
_SUFFIXES = ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp .heic .heif".split()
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

    @property
    def suit_the_model(self) -> bool:
        return len(self.specs) == 1 and all(spec.dtype == STRING or _axes(spec.shape) for spec in self.specs.values())

    def takes(self, file: Path) -> bool:
        """A string input gets a file as it is, and so may take sound too."""
        takes_strings = all(spec.dtype == STRING for spec in self.specs.values())
        return file.suffix.lower() in (*_SUFFIXES, *[".wav"] * takes_strings)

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
        if not (axes := _axes(shape)):
            raise InputError(f"Input {name!r} is {spec}, which is not the shape of a picture. Give an .npz.")
        sizes = dict(zip(axes, shape or (), strict=False))
        pixels = self._pixels(source, content, sizes.get("W"), sizes.get("H"), sizes.get("C") or ("C" in axes) * 2 + 1)
        scaled = SCALINGS[self.scaling or "0..255"](pixels)
        if scaled.shape != pixels.shape or (spec.dtype.kind in "iu" and self.scaling not in (None, "0..255")):
            raise InputError(f"Input {name!r} is {spec}, which the scaling {self.scaling!r} does not suit.")
        return np.einsum(f"HWC->{axes.removeprefix('N')}", scaled).astype(spec.dtype)

    def _pixels(self, source: str, content: bytes, width: int | None, height: int | None, channels: int) -> np.ndarray:
        from PIL.Image import Resampling

        image = _decoded(source, content, _CHANNEL_COUNTS[channels])
        size, box = (width or image.width, height or image.height), None
        if self.resize == "crop":
            zoom = min(image.width / size[0], image.height / size[1]) * _KEPT_BY_CROP
            left, top = (image.width - size[0] * zoom) / 2, (image.height - size[1] * zoom) / 2
            box = (left, top, image.width - left, image.height - top)
        return np.atleast_3d(np.asarray(image.resize(size, Resampling.BILINEAR, box)))


def _decoded(source: str, content: bytes, mode: str) -> "Image":
    """Upright, as a viewer shows it. Transparency is dropped, as TensorFlow drops it."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(content)) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip, and not scale
            elif image.mode in ("I", "F"):
                raise InputError(f"The picture {source} has signed or 32-bit pixels, of no known range. Give an .npz.")
            return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    except UnidentifiedImageError:
        raise InputError(f"The picture {source} is damaged, or in an unknown format, such as HEIC.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise InputError(f"The picture {source} is damaged, or too large.") from None


def _axes(shape: tuple[int | None, ...] | None) -> str | None:
    if shape is None:
        return "NHWC"
    if len(shape) == 4 and shape[3] in _CHANNEL_COUNTS:
        return "NHWC"
    if len(shape) == 4 and (shape[1] in _CHANNEL_COUNTS or shape[3] is None):
        return "NCHW" if shape[1] in _CHANNEL_COUNTS else "NHWC"
    if len(shape) == 3:
        return "HWC" if shape[2] in (1, 3) else "NHW"
    return None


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
