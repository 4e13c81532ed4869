import tomllib

import sdekern as sk
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_triton_is_not_a_dependency():
    """Installing it could replace the version that torch pins."""
    assert not any("triton" in requirement for requirement in PROJECT["dependencies"])


def test_package_version_matches_the_metadata():
    assert sk.__version__ == PROJECT["version"]
