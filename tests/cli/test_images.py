import os
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from sdekern.cli.jobs.images import open_images
from tests.cli.commands import random_images, save_images

X = random_images(3)
RGB = Image.fromarray(X[0])


def read_images(path, shape=(3, 4, 5), **options):
    """The names, and the pixels in NHWC."""
    with open_images(path, shape, **options) as images:
        ids = range(len(images))
        return list(map(images.get_name, ids)), images.read_batch(ids).permute(0, 2, 3, 1).numpy()


def test_nested_hidden_linked_and_stray_files(tmp_path, capsys):
    names = ["B.PNG", "a/deep/é 猫.Bmp", "z.png"]
    save_images(tmp_path, X, names)
    save_images(tmp_path, X, [".hidden.png", ".cache/x.png", "scan.tiff"])
    for stray in (".DS_Store", "._B.PNG", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    actual_names, pixels = read_images(tmp_path)
    assert actual_names == names
    np.testing.assert_array_equal(pixels, X)
    assert "Skipping 2 files" in (message := capsys.readouterr().err) and "scan.tiff" in message


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8(tmp_path):
    RGB.save(tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert read_images(tmp_path)[0] == [r"caf\xe9.png"]


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("a.bmp", "RGB"), ("a.bmp", "P"), ("a.webp", "RGB"), ("a.webp", "RGBA")],
)
def test_lossless_forms_keep_their_values(tmp_path, name, mode):
    image = RGB.convert(mode)
    image.save(tmp_path / name, lossless=True)
    np.testing.assert_array_equal(read_images(tmp_path)[1][0], image.convert("RGB"))


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    RGB.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.JPG", exif=exif)
    stored = np.asarray(Image.open(tmp_path / "a.JPG"))
    np.testing.assert_array_equal(read_images(tmp_path)[1][0], np.rot90(stored, -1))


def encode_exif(*entries):
    """Each entry is (tag, TIFF type, count, four value bytes)."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("tag", [0x010F, 0x011A, 0x0128, 0x0132, 0x8769, 0x8825])
@pytest.mark.filterwarnings("ignore:.*(EXIF|Metadata|Truncated)")
def test_an_exif_tag_of_the_wrong_type_does_not_affect_the_pixels(tmp_path, suffix, tag):
    path = tmp_path / f"a.{suffix}"
    rotated = RGB.transpose(Image.Transpose.ROTATE_90)
    rotated.save(path)
    expected = np.rot90(np.asarray(Image.open(path)), -1)
    for tiff_type, count in [(1, 4), (2, 4), (3, 2), (4, 1), (7, 4), (9, 1), (11, 1)]:
        exif = encode_exif((0x0112, 3, 1, b"\6\0\0\0"), (tag, tiff_type, count, b"abc\0"))
        rotated.save(path, exif=exif)
        np.testing.assert_array_equal(read_images(path)[1][0], expected)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_equals_pillows(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    RGB.save(tmp_path / "a.png", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    np.testing.assert_array_equal(read_images(tmp_path, (3, *expected.shape[:2]))[1][0], expected)


def test_a_grey_model_takes_only_grey(tmp_path):
    RGB.convert("L").save(tmp_path / "a.png")
    RGB.convert("L").convert("RGB").save(tmp_path / "b.png")
    np.testing.assert_array_equal(
        read_images(tmp_path, (1, 4, 5))[1][..., 0], [RGB.convert("L")] * 2
    )
    RGB.save(tmp_path / "c.png")
    with pytest.raises(ValueError, match=r"c\.png is in colour"):
        read_images(tmp_path, (1, 4, 5))


def save_16_bit_png(path, colour_type, channels):
    """Pillow cannot write 16-bit colour."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 5, 4, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + b"\xff" * (5 * channels * 2)) * 4),
        b"IEND",
    ]
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def save_truncated(path):
    RGB.save(path)
    os.truncate(path, 70)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: RGB.resize((8, 6)).save(path), "is 8x6, but the model takes 5x4"),
        (lambda path: save_16_bit_png(path, 0, 1), "has 16 bits"),
        (lambda path: save_16_bit_png(path, 2, 3), "has 16 bits"),
        (lambda path: save_16_bit_png(path, 4, 2), "has 16 bits"),
        (lambda path: save_16_bit_png(path, 6, 4), "has 16 bits"),
        (lambda path: Image.new("RGBA", (5, 4), (1, 2, 3, 254)).save(path), "has transparent"),
        (lambda path: Image.new("P", (5, 4)).save(path, transparency=0), "has transparent"),
        (lambda path: RGB.save(path, transparency=RGB.getpixel((0, 0))), "has transparent"),
        (lambda path: RGB.convert("CMYK").save(path, "JPEG"), "has the colour mode CMYK"),
        (
            lambda path: RGB.save(path, save_all=True, append_images=[RGB.rotate(180)]),
            "is animated",
        ),
        (lambda path: RGB.save(path, "TIFF"), "cannot be read"),
        (lambda path: path.symlink_to("absent"), "cannot be read"),
        (lambda path: path.touch(), "cannot be read"),
        (save_truncated, "cannot be read"),
    ],
)
def test_an_unusable_image_is_reported(tmp_path, save, message):
    save(save_images(tmp_path, X) / "bad.png")
    with pytest.raises(ValueError, match=rf"1 image cannot.*\n  bad\.png {message}"):
        read_images(tmp_path)


def test_many_unusable_images_are_counted(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)12 images cannot.*and 2 more"):
        read_images(save_images(tmp_path, random_images(12)), (3, 8, 8))


def test_an_empty_or_missing_input_raises(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        read_images(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        read_images(tmp_path / "absent")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        np.asfortranarray,
        lambda x: np.concatenate([x, np.full_like(x[..., :1], 255)], axis=3),
    ],
    ids=["NHWC", "NCHW", "Fortran", "opaque"],
)
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", np.save),
        ("x.NPZ", np.savez),
        ("x.npz", lambda file, x: np.savez_compressed(file, labels=np.arange(3), images=x)),
    ],
)
def test_arrays_in_every_layout(tmp_path, arrange, name, save):
    with (tmp_path / name).open("wb") as file:
        save(file, arrange(X))
    names, pixels = read_images(tmp_path / name)
    assert names == [f"{name}[{n}]" for n in range(3)]
    np.testing.assert_array_equal(pixels, X)


def test_a_grey_array_needs_no_channel_axis(tmp_path):
    np.save(tmp_path / "x.npy", X[..., 0])
    np.testing.assert_array_equal(read_images(tmp_path / "x.npy", (1, 4, 5))[1], X[..., :1])
    with pytest.raises(ValueError, match="one colour image or 3 grey ones"):
        read_images(tmp_path / "x.npy")
    np.save(tmp_path / "x.npy", X[:2, ..., 0])
    np.testing.assert_array_equal(read_images(tmp_path / "x.npy")[1], X[:2, ..., [0, 0, 0]])


def test_ambiguous_arrays_need_an_option(tmp_path):
    path, cubes = tmp_path / "x.npz", X[:, :3, :3]
    np.savez(path, train=cubes[:1], test=cubes)
    for key in (None, "absent"):
        with pytest.raises(ValueError, match=r"train \(1, 3, 3, 3\), test .*--key"):
            read_images(path, (3, 3, 3), key=key)
    with pytest.raises(ValueError, match="--layout"):
        read_images(path, (3, 3, 3), key="test")
    for layout, expected in (("NHWC", cubes), ("NCHW", cubes.transpose(0, 2, 3, 1))):
        np.testing.assert_array_equal(
            read_images(path, (3, 3, 3), key="test", layout=layout)[1], expected
        )


class FailsIfUnpickled:
    def __reduce__(self):
        return pytest.fail, ("an array was unpickled",)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (X / 255, "float64 values.*range"),
        (X.astype(np.uint16), "uint16 values"),
        (np.array([FailsIfUnpickled()]), "Pickled objects are never loaded"),
        (X[:, :3], r"\(3, 3, 5, 3\), but the model takes \(N, 4, 5, C\)"),
        (X[0], r"but the model takes \(N,"),
        (X[..., :2], "has 2 channels"),
        (X[:0], "holds no images"),
    ],
)
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_an_unusable_array_is_reported(tmp_path, array, message, name, save):
    save(tmp_path / name, array)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_images(tmp_path / name)


@pytest.mark.parametrize("retained", [0, 20, 200])
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_an_array_file_that_was_truncated(tmp_path, retained, name, save):
    save(tmp_path / name, X)
    os.truncate(tmp_path / name, retained)
    with pytest.raises(OSError, match=f"{name} cannot be read"):
        read_images(tmp_path / name)
