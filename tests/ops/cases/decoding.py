"""Images, WAV, base64, raw bytes and CSV. Pixels must be TensorFlow's exactly."""

import gzip
import io
import struct
import wave
import zlib

import numpy as np
import tensorflow as tf
from PIL import Image

from tests.ops.cases.strings import ODD, strings
from tests.ops.table import case, floats, ints
from tests.support.pictures import photo, png, saved

raw = tf.raw_ops

BOTH = (True, False)


def files_case(name, decode, *files):
    case(name, lambda *each: list(map(decode, each)), *(np.array(file, object) for file in files), free=False)


PHOTO = photo()
SUBSAMPLED = saved(PHOTO, "JPEG", subsampling="4:2:0")
JPEGS = [
    SUBSAMPLED,
    saved(PHOTO, "JPEG", subsampling="4:2:2", progressive=True),
    saved(PHOTO, "JPEG", subsampling="4:4:4", quality=98),
    saved(PHOTO, "JPEG", "L"),
]
JPEG_OPTIONS = [
    {},
    {"dct_method": "INTEGER_ACCURATE", "channels": 3},
    {"fancy_upscaling": False},
    {"channels": 1},
    *({"ratio": ratio} for ratio in (2, 4, 8)),
]
files_case("jpeg", lambda x: [tf.io.decode_jpeg(x, **options) for options in JPEG_OPTIONS], *JPEGS)
files_case(
    "jpeg-odd-files",
    lambda x: [tf.io.decode_jpeg(x), tf.io.extract_jpeg_shape(x)],
    saved(PHOTO, "JPEG", "CMYK"),
    saved(PHOTO, "JPEG", keep_rgb=True),
    saved(PHOTO[:1, :1], "JPEG"),
    SUBSAMPLED + b"trailing \xff\xda bytes",
    SUBSAMPLED.replace(b"\xff\xc0", b"stray\xff\xc0", 1),
)
# What stands for the lost part of a file is arbitrary.
files_case("jpeg-recovered", lambda x: tf.io.decode_jpeg(x, try_recover_truncated=True)[:15], SUBSAMPLED[:-200])
WINDOWS = [[0, 0, 37, 53], [3, 5, 20, 11], [16, 16, 8, 16], [1, 17, 30, 35], [5, 32, 9, 3], [0, 2, 4, 1]]


def cropped(x, window):
    """In the first and last columns, TensorFlow's crop may differ from its own decoding of the whole."""
    crop = tf.io.decode_and_crop_jpeg
    return crop(x, window, fancy_upscaling=False), crop(x, window)[:, 1:-1]


files_case("jpeg-cropped", lambda x: [cropped(x, each) for each in WINDOWS], *JPEGS)


def samples(depth, channels):
    return ints(5, 7, channels, low=0, high=2**depth)


PALETTE = ints(48, low=0, high=256, dtype=np.uint8).tobytes()
PNGS = [
    *(png(samples(depth, 1), depth, 0) for depth in (1, 2, 4, 8, 16)),
    *(png(samples(depth, count), depth, kind) for depth in (8, 16) for kind, count in [(2, 3), (4, 2), (6, 4)]),
    *(png(samples(4, 1), depth, 3, PLTE=PALETTE) for depth in (4, 8)),
    *(png(samples(4, 1), 8, 3, PLTE=PALETTE, tRNS=opacities) for opacities in (b"\xff\0", b"\x80\x40\0")),
    *(png(samples(min(depth, 2), 1), depth, 0, tRNS=b"\0\1") for depth in (1, 2, 8, 16)),
    png(samples(1, 3), 8, 2, tRNS=b"\0\1\0\0\0\1"),
    png(PHOTO, 8, 2, sRGB=b"\0"),
    png(PHOTO, 8, 2, gAMA=struct.pack(">I", 55000)),
    saved(PHOTO, "PNG"),
]
for channels in (0, 1, 3, 4):
    files_case(
        f"png-{channels}", lambda x, n=channels: [tf.io.decode_png(x, n, t) for t in (tf.uint8, tf.uint16)], *PNGS
    )

MOVED = PHOTO.copy()
MOVED[5:15, 9:30] = 0, 255, 0
FRAMES = [Image.fromarray(each) for each in (MOVED, photo(seed=1))]
ANIMATIONS = [saved(PHOTO, "GIF", save_all=True, append_images=FRAMES, disposal=each) for each in (1, 2)]
STILL = saved(PHOTO, "GIF", interlace=True, transparency=3)
files_case("gif", tf.io.decode_gif, *ANIMATIONS, STILL, SUBSAMPLED, PNGS[0])
BMPS = [saved(PHOTO, "BMP", mode) for mode in ("RGB", "RGBA", "L")]
files_case("bmp", lambda x: [tf.io.decode_bmp(x, channels) for channels in (0, 3, 4)], *BMPS)
WEBPS = [saved(PHOTO, "WEBP"), saved(np.dstack([PHOTO, PHOTO[..., 0]]), "WEBP", lossless=True)]
files_case("webp", lambda x: [raw.DecodeWebP(contents=x), tf.io.decode_image(x, expand_animations=False)], *WEBPS)
files_case("image-by-another-op", lambda x: [tf.io.decode_jpeg(x, 3), tf.io.decode_png(x)], SUBSAMPLED, PNGS[-1], STILL)
files_case(
    "image-of-any-kind",
    lambda x: [
        raw.DecodeImage(contents=x, dtype=dtype, channels=channels, expand_animations=expand)
        for dtype, channels, expand in [(tf.uint8, 0, True), (tf.float32, 3, False), (tf.uint16, 3, True)]
    ],
    *(SUBSAMPLED, PNGS[-1], PNGS[8], ANIMATIONS[0], BMPS[0]),
)


def wav(channels):
    stream = io.BytesIO()
    with wave.open(stream, "wb") as file:
        file.setparams((channels, 2, 16000, 0, "NONE", ""))
        file.writeframes(ints(9, channels, low=-(2**15), high=2**15, dtype=np.int16).tobytes())
    return stream.getvalue()


files_case(
    "wav",
    lambda x: [tf.audio.decode_wav(x, *sizes) for sizes in [(-1, -1), (1, 4), (3, 12)]],
    *(wav(1), wav(2), wav(2).replace(b"data", b"LIST\4\0\0\0INFOdata")),
)
case("wav-encoded", lambda x: tf.audio.encode_wav(tf.concat([x, [[2.5 / 32768, -0.5 / 32768]]], 0), 8000), floats(9, 2))

case(
    "base64",
    lambda x, encoded: [tf.io.encode_base64(x), tf.io.encode_base64(x, pad=True), tf.io.decode_base64(encoded)],
    ODD,
    strings("", "YQ", "YQ==", "__4", "--8=", "YWJj"),
)
case(
    "decode-raw",
    lambda x, odd: [
        *(tf.io.decode_raw(x, t, little) for t in (tf.uint8, tf.int16, tf.float32, tf.int64) for little in BOTH),
        tf.io.decode_raw(x[0, 0], tf.float16),
        tf.io.decode_raw(x[:0], tf.int32),
        *(tf.io.decode_raw(odd, tf.uint16, little, fixed_length=4) for little in BOTH),
    ],
    strings(b"12345678", b"\x01\2\3\4\0\0\0\0").reshape(2, 1),
    strings(b"", b"ab", b"abcd", b"abcdefg"),
)
case(
    "decode-compressed",
    lambda x, y: [tf.io.decode_compressed(x, "ZLIB"), tf.io.decode_compressed(y, "GZIP"), tf.io.decode_compressed(x)],
    strings(*map(zlib.compress, ODD)),
    strings(gzip.compress(b"one", mtime=0), gzip.compress(b"one", mtime=0) + gzip.compress(b"two", mtime=0)),
)
case(
    "parse-tensor",
    lambda x: [tf.io.parse_tensor(x[0], tf.float32), tf.io.parse_tensor(x[1], tf.string)],
    strings(*(tf.make_tensor_proto(each).SerializeToString() for each in (floats(2, 3), ODD))),
)
case(
    "csv",
    lambda x, plain: [
        tf.io.decode_csv(x, [[0], [-1.5], ["none"], tf.constant([], tf.int64)], na_value="NA"),
        tf.io.decode_csv(x, [[0.0], [""]], select_cols=[0, 2], na_value="NA"),
        tf.io.decode_csv(plain, [["-"], tf.constant([1], tf.float64)], ";", use_quote_delim=False),
    ],
    strings("1,2.5,text,9007199254740993", ',,"a,""b""\nc", 4', '"7",NA,NA,-1', b'NA,1e3,\xff,"5"'),
    strings('"a;0.1', ";").reshape(2, 1),
)
case("serialize-tensor", lambda *each: list(map(tf.io.serialize_tensor, each)), floats(2, 3), ints(), ODD, floats(0))
case(
    "images-encoded",
    lambda x: [
        *(tf.io.decode_png(tf.io.encode_png(x[..., :count])) for count in (1, 2, 3)),
        tf.io.decode_png(tf.io.encode_png(tf.stack([x, x[::-1]]), 1)[1]),
        tf.io.decode_jpeg(tf.io.encode_jpeg(x)),
        tf.io.decode_jpeg(tf.io.encode_jpeg(x[..., :1], "grayscale", 40)),
        tf.io.decode_jpeg(tf.io.encode_jpeg(x, "rgb", 10, True, True, chroma_downsampling=False)),
    ],
    PHOTO[:9, :11],
)
