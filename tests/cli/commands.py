"""Runs the commands in this process, and looks at what they leave."""

import csv

import numpy as np
from PIL import Image

from sdekern.cli import main


def sample_line(directory, *options, model="gaussian"):
    line = ["sample", f"tests.cli.models:{model}", "-o", directory, "-n", 7, "--device", "cpu"]
    return list(map(str, [*line, *options]))


def likelihood_line(images, table, *options, model="gaussian"):
    line = ["likelihood", f"tests.cli.models:{model}", images, "-o", table, "--device", "cpu"]
    return list(map(str, [*line, "--steps", 6, *options]))


def sample(*arguments, **options):
    return main(sample_line(*arguments, **options))


def likelihood(*arguments, **options):
    return main(likelihood_line(*arguments, **options))


def random_images(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 4, 5, 3), np.uint8)


def save_images(directory, images, names=None):
    for name, image in zip(names or map("{}.png".format, range(len(images))), images, strict=True):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / name)
    return directory


def read_rows(table):
    with table.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def contents(directory):
    """Every file's bytes, hidden ones too."""
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def identity(path):
    """Changes if the file is written again, even with the same bytes."""
    return path.stat().st_ino, path.stat().st_mtime_ns
