"""String ops, regular expressions, hashes and Unicode, and strings of any bytes through the ops that move them."""

import numpy as np
import tensorflow as tf

from tests.ops.table import case

raw = tf.raw_ops


def strings(*values):
    return np.array([each.encode() if isinstance(each, str) else each for each in values], object)


ODD = strings(b"", b"a\0", b"\xff\xfe", "é€😀", b"a", b"\0")
TEXT = strings("Hello, Wörld!", "", "  a  b\t\n", ",x,,y,", "straße İǅ ΟΔΟΣ", "1<>2<><>3")
NONE = strings()
BROKEN = strings(b"a\xffb", b"\xe2\x82", b"\xf0\x9f\x98x\xed\xa0\x80", b"\x01ok\xc0\x80", "", "€" * 100 + "\ufffd")

case(
    "strings-moved",
    lambda x, y: [
        tf.reshape(x, [2, -1]),
        tf.transpose(tf.reshape(x, [2, -1])),
        tf.gather(x, [2, 2, 1]),
        tf.concat([x, [b"\xc3\0"], y], 0),
        tf.where(tf.equal(x, y), b"same\0", x),
        tf.not_equal(x, b"a"),
        tf.tile(x[1:3], [2]),
        tf.stack([x, y])[::-1],
        tf.zeros_like(x),
        tf.fill([2], x[1]),
    ],
    ODD,
    ODD[[0, 4, 2, 3, 1, 5]],
)
case("strings-constant", lambda x: [tf.gather(tf.concat([ODD, ODD[:2]], 0), x), tf.constant(ODD)[1]], [7, 2])
case("strings-added", lambda x, y: [x + y, raw.Add(x=x[:, None], y=x)], ODD, strings(b"\0").reshape(()))
case("strings-folded-shape", lambda x: tf.reduce_sum(x, tf.strings.to_number("1", tf.int32)), [[1.0, 2], [3, 4]])

REALS = [0, -0.0, 1.5, -2.5, 1e-7, 123456789.125, np.inf, -np.inf, np.nan]
FORMS = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True}, {"width": 12, "fill": "0"}, {"precision": 0}]
for dtype in (np.float32, np.float64):
    case(f"as-string-{dtype.__name__}", lambda x: [tf.as_string(x, **form) for form in FORMS], np.array(REALS, dtype))
case(
    "as-string-others",
    lambda x, *others: [
        *(tf.as_string(x, width=5, fill=fill) for fill in ("", "0", "+", "-", " ")),
        *map(tf.as_string, others),
        tf.as_string(others[-1], width=3),
    ],
    *(np.array([0, -7, 2**63 - 1]), np.array([255], np.uint8), [True, False], np.array([0.1], np.float16), ODD),
)
case(
    "string-format",
    lambda *tensors: [
        tf.strings.format("é {} %s {}", [each, each[(0,) * each.shape.rank]], summarize=most)
        for each in tensors
        for most in (-1, 1, 3)
    ],
    *(np.array([*REALS, 0.1], dtype) for dtype in (np.float32, np.float64)),
    np.arange(18).reshape(3, 2, 3) - 2**40,
    np.concatenate([ODD[3:], TEXT[:3], strings("'\"\\")]),
    [[True, False]],
)
case(
    "string-to-number",
    lambda real, whole, long: [
        *(tf.strings.to_number(real, each) for each in (tf.float32, tf.float64)),
        tf.strings.to_number(whole, tf.int32),
        *(tf.strings.to_number(long, each) for each in (tf.int64, tf.uint64)),
    ],
    strings("1.5", " -2e3 ", ".5", "5.", "+1", "inf", "-Infinity", "nan", "1e-50", "0x10"),
    strings("0", " -2147483648", "007 "),
    strings("9223372036854775807", "9007199254740993"),
)
case(
    "string-to-number-plain",
    lambda real, whole: [
        *(tf.strings.to_number(real, each) for each in (tf.float32, tf.float64)),
        *(tf.strings.to_number(whole, each) for each in (tf.int32, tf.int64)),
    ],
    strings("1.", "-.5", "+2E-3", "1e99", "007"),
    strings("+1", "-2147483648", "007"),
)
case(
    "string-to-number-tie", lambda x: tf.as_string(tf.strings.to_number(x)), strings("16777217.0000000001", "16777217")
)

case(
    "string-joins",
    lambda x, ids: [
        tf.strings.join([x, "-", x], "\0"),
        *(
            raw.ReduceJoin(inputs=x, reduction_indices=axes, keep_dims=keep, separator=",")
            for axes, keep in [(0, False), ([-1], True), ([0, 1], False), ([1, 0], False), (np.zeros(0, "i4"), False)]
        ),
        tf.strings.reduce_join(x[:0], 0),
        tf.strings.unsorted_segment_join(x, ids, 4, "|"),
    ],
    TEXT.reshape(3, 2),
    np.array([2, 0, 2]),
)
for name, x in {"text": TEXT, "none": NONE}.items():
    case(
        f"string-splits-{name}",
        lambda x: [
            *(raw.StringSplit(input=x, delimiter=at, skip_empty=s) for at in ("", " ", ", ") for s in (True, False)),
            *(raw.StringSplitV2(input=x, sep=at, maxsplit=most) for at in ("", ",", "<>") for most in (-1, 0, 1)),
        ],
        x,
    )
case(
    "string-case-and-length",
    lambda x: [
        tf.strings.strip(x),
        *(change(x, encoding) for change in (tf.strings.lower, tf.strings.upper) for encoding in ("", "utf-8")),
        *(tf.strings.length(x, unit) for unit in ("BYTE", "UTF8_CHAR")),
    ],
    np.concatenate([TEXT, ODD, strings("\x0b\x0c\x1c x \x85")]),
)
case(
    "substr",
    lambda x, starts, lengths: [
        tf.strings.substr(x, *where, unit)
        for unit in ("BYTE", "UTF8_CHAR")
        for where in [(0, 2), (-2, 9), (1, 0), (1, -1), (-3, -1 if unit == "BYTE" else 1), (starts, lengths)]
    ],
    strings("héllo", "€€€", "abc"),
    np.array([[0, 1, -1], [2, 2, 2]]),
    np.array([[1, 5, 1], [0, 1, 2]]),
)
case("substr-of-nothing", lambda x: [tf.strings.substr(x, 0, 3), tf.strings.substr(x[1:], 2, 3)], strings("", "ab"))
case(
    "ngrams",
    lambda x, splits: [
        raw.StringNGrams(
            data=x,
            data_splits=splits,
            separator="|",
            ngram_widths=widths,
            left_pad="<",
            right_pad=">",
            pad_width=padding,
            preserve_short_sequences=short,
        )
        for widths, padding, short in [([1, 2], 0, False), ([3], -1, False), ([3], 1, False), ([5], 1, True)]
    ],
    strings(*"abcdef"),
    np.array([0, 1, 1, 6], np.int32),
)

PATTERNS = [(r"[[:punct:]]", ""), (r"(\w+) (\w+)?", r"\2\\\1"), (r"x*", "-"), (r"\pL", r"<\0>"), (r"^|$|\b", "|")]
case(
    "regexes",
    lambda x, pattern: [
        *(tf.strings.regex_replace(x, *pair, everywhere) for pair in PATTERNS for everywhere in (True, False)),
        *(tf.strings.regex_full_match(x, each) for each in (r".*\d", r"(?i)h.*ö.*", "", r"\C*")),
        tf.strings.regex_replace(x, pattern, tf.constant(r"\0\0")),
        tf.strings.regex_full_match(x, pattern),
    ],
    np.concatenate([TEXT, ODD]),
    strings("a|.,").reshape(()),
)

# The hashes treat each of these ranges of length in its own way.
LENGTHS = strings(*(bytes(range(255, 255 - size, -1)) for size in (0, 1, 3, 4, 7, 8, 9, 16, 17, 32, 33, 64, 65, 200)))
case(
    "string-hashes",
    lambda x, numbers: [
        *(hashed(x, n) for hashed in (tf.strings.to_hash_bucket, tf.strings.to_hash_bucket_fast) for n in (7, 2**62)),
        tf.strings.to_hash_bucket_strong(x, 2**62, [123, -(2**60)]),
        *map(tf.fingerprint, (x, tf.reshape(x, [2, 7]), x[:, None], numbers)),
    ],
    LENGTHS,
    np.arange(6, dtype=np.float32).reshape(2, 3),
)

READINGS = [{}, {"errors": "ignore"}, {"replacement_char": 63, "replace_control_characters": True}]
case(
    "unicode-decode",
    lambda x, wide: [
        *(raw.UnicodeDecodeWithOffsets(input=x, input_encoding="UTF-8", **options) for options in READINGS),
        raw.UnicodeDecode(input=x, input_encoding="ISO-8859-1", Tsplits=tf.int64),
        raw.UnicodeDecodeWithOffsets(input=wide, input_encoding="UTF-16-BE"),
        *(tf.strings.unicode_transcode(x, "utf8", to) for to in ("UTF-8", "UTF-16-BE", "UTF-32-BE")),
    ],
    np.concatenate([TEXT, BROKEN]),
    strings("a😀é".encode("utf-16-be")),
)
case(
    "unicode-encode",
    lambda codes, splits: [
        raw.UnicodeEncode(input_values=codes, input_splits=splits, output_encoding=to, errors=errors)
        for to in ("UTF-8", "UTF-16-BE", "UTF-32-BE")
        for errors in ("replace", "ignore")
    ],
    np.array([104, 0, 0x20AC, 0x1F600, -1, 0xD800, 0x110000, 0xFFFF, 0xFDD0, 33], np.int32),
    np.array([0, 2, 2, 10]),
)
