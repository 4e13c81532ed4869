import errno
import os
from itertools import count

import pytest

from tests.cli.commands import random_images, save_images


@pytest.fixture
def images(tmp_path):
    return save_images(tmp_path / "images", random_images(7))


@pytest.fixture
def fill_disk(monkeypatch):
    """fill_disk(n) makes the disk full after n more files or batches of scores."""
    real = os.fsync

    def fill(after):
        calls = count()

        def fsync(descriptor):
            if next(calls) >= after:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            real(descriptor)

        monkeypatch.setattr(os, "fsync", fsync)

    return fill
