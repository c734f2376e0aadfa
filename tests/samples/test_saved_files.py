"""Files as people really save them give what clean ones give, or an error that names the cause."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from graphkiln import InputError
from graphkiln.samples.labels import read_labels
from tests.samples.test_forms import FLOAT, PIXELS, X, example, model_of, png, read, records

PICTURE = Image.fromarray(PIXELS[0])
GREY = PICTURE.convert("L")
TAKES_PICTURES = model_of(x=(np.uint8, (None, None, None, 3)))


def with_alpha(image):
    (image := image.copy()).putalpha(90)
    return image


def saved_turned(path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6  # turn it clockwise to show it
    PICTURE.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, lossless=True)


def deep(image, order="<"):
    return Image.fromarray((np.asarray(image, np.uint16) * 257).astype(f"{order}u2"))


PALETTE = PICTURE.convert("P", palette=Image.Palette.ADAPTIVE)
PICTURES = {
    "UPPER.PNG": (PICTURE.save, PICTURE),
    "plain.ppm": (PICTURE.save, PICTURE),
    "alpha.png": (with_alpha(PICTURE).save, PICTURE),
    "palette.gif": (PALETTE.save, PICTURE),
    "palette_with_alpha.png": (lambda path: PALETTE.save(path, transparency=bytes(range(24))), PICTURE),
    "cmyk.tiff": (PICTURE.convert("CMYK").save, PICTURE),
    "turned.png": (saved_turned, PICTURE),
    "turned.webp": (saved_turned, PICTURE),
    "turned.tif": (saved_turned, PICTURE),
    "grey.png": (GREY.save, GREY),
    "grey_with_alpha.png": (with_alpha(GREY).save, GREY),
    "deep.png": (deep(GREY).save, GREY),
    "deep.pgm": (deep(GREY).save, GREY),
    "deep_big_endian.tif": (deep(GREY, ">").save, GREY),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_is_read_as_it_is_shown(name, tmp_path):
    save, shown = PICTURES[name]
    save(tmp_path / name)
    np.testing.assert_array_equal(read(tmp_path, TAKES_PICTURES)[0], shown.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_keeps_its_colour(mode, tmp_path):
    Image.new("RGB", (8, 8), (200, 90, 30)).convert(mode).save(tmp_path / "photo.JFIF", quality=100)
    np.testing.assert_allclose(read(tmp_path, TAKES_PICTURES)[0, 4, 4], (200, 90, 30), atol=2)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_of_no_known_range_are_refused(dtype, tmp_path):
    Image.fromarray(np.ones((4, 4), dtype)).save(tmp_path / "scan.tif")
    with pytest.raises(InputError, match=r"scan\.tif has signed or 32-bit pixels"):
        read(tmp_path, TAKES_PICTURES)


def test_a_phones_picture_is_not_passed_over(tmp_path):
    PICTURE.save(tmp_path / "a.png")
    (tmp_path / "b.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(InputError, match=r"b\.HEIC .* such as HEIC"):
        read(tmp_path, TAKES_PICTURES)


def test_linked_folders_are_read_once(tmp_path):
    for name in ("samples", "cats"):
        (tmp_path / name).mkdir()
        PICTURE.save(tmp_path / name / "0.png")
    (tmp_path / "samples/cats").symlink_to(tmp_path / "cats")
    (tmp_path / "cats/back").symlink_to(tmp_path / "samples")
    assert len(read(tmp_path / "samples", TAKES_PICTURES)) == 2


@pytest.mark.parametrize("stray", ["Thumbs.db", "list-of-classes.txt", "labels.npy", "x.records.idx", "notes.json"])
def test_stray_files_are_named_and_passed_over(stray, tmp_path, caplog):
    np.savez(tmp_path / "samples.npz", x=X, labels=np.array([{}], object))
    (tmp_path / stray).write_text("stray")
    with caplog.at_level("INFO", "graphkiln"):
        np.testing.assert_array_equal(read(tmp_path), X)
    assert f"passing over {stray!r}" in caplog.text


def test_a_picture_beside_the_samples_of_a_table_is_a_stray(tmp_path):
    np.save(tmp_path / "rows.npy", X[0])
    (tmp_path / "plot.png").write_bytes(png(PIXELS[0]))
    np.testing.assert_array_equal(read(tmp_path, model_of(x=(FLOAT, (None, 2)))), X[0])


@pytest.mark.parametrize("name", ["all.npz", "all.tfrecord"])
def test_a_folder_with_two_forms_of_samples_is_refused(name, tmp_path):
    PICTURE.save(tmp_path / "preview.png")
    if name.endswith("npz"):
        np.savez(tmp_path / name, x=PIXELS)
    else:
        records(tmp_path / name, [example(image=[png(PIXELS[0])])])
    with pytest.raises(InputError, match=f"both pictures and {name}"):
        read(tmp_path, TAKES_PICTURES)


@pytest.mark.parametrize("repeats", [1, 2**17])
@pytest.mark.parametrize(("saved", "taken"), [("f8", "f4"), (">f4", "f4"), ("i8", "i4")])
def test_numpys_default_types_become_the_models(saved, taken, repeats, tmp_path):
    np.save(tmp_path / "x.npy", given := np.tile(4 * X, (repeats, 1, 1)).astype(saved))
    found = read(tmp_path / "x.npy", model_of(x=(taken, (None, 2, 2))))
    assert (found.dtype, np.array_equal(found, given)) == (taken, True)


def test_an_integer_that_does_not_fit_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", [2**40])
    with pytest.raises(InputError, match="has type int64, but must be int32"):
        read(tmp_path / "x.npy", model_of(x=(np.int32, (None,))))


@pytest.mark.parametrize("name", ["LOG.JSONL", "log.ndjson"])
def test_requests_by_line_from_windows(name, tmp_path):
    lines = ["", *(json.dumps({"instances": [row]}) for row in X.tolist()), "", ""]
    (tmp_path / name).write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(read(tmp_path), X)


@pytest.mark.parametrize(
    ("row", "cause"),
    [([[1, None], [2, 3]], "has a null"), ([[1, "NA"], [2, 3]], "has type string"), ([[1]], "has shape")],
)
def test_a_bad_request_is_named_by_its_line(row, cause, tmp_path):
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"instances": [each]}) for each in (X[0].tolist(), row)))
    with pytest.raises(InputError, match=rf"line 2 of .*log\.jsonl.* {cause}"):
        read(tmp_path)


def test_labels(tmp_path):
    (tmp_path / "windows.TXT").write_text("3 \n0\n\n", "utf-8-sig", newline="\r\n")
    np.savetxt(tmp_path / "floats.txt", [3, 0])
    np.save(tmp_path / "column.npy", [[3], [0]])
    assert [read_labels(each).tolist() for each in (*tmp_path.iterdir(), (3, 0))] == [[3, 0]] * 4
    with pytest.raises(InputError, match="one class number for each sample"):
        read_labels(np.eye(3, dtype=int))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("label\n3", "line 1 is 'label'"), ("3\n1 7", "line 2 is '1 7'"), ("0.5", "one is 0.5"), ("-1", "one is -1")],
)
def test_labels_that_are_not_classes_are_refused(text, cause, tmp_path):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(InputError, match=rf"labels\.txt .*: {cause}"):
        read_labels(tmp_path / "labels.txt")
