"""Runs the GPU tests on the mock CUDA runtime, and reports each skip as a subtest."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.gpu.standin.build import get_environment, get_missing_requirement
from tests.support import ROOT

pytestmark = pytest.mark.slow


def run_on_mock_runtime(test_path, report_path):
    """The finished process, and the test cases of its JUnit report."""
    options = ["-q", "-p", "no:cacheprovider", f"--junitxml={report_path}"]
    command = [sys.executable, "-m", "pytest", *options, test_path]
    result = subprocess.run(
        command, env=get_environment(), cwd=ROOT, capture_output=True, text=True
    )
    assert report_path.exists(), result.stdout + result.stderr
    return result, list(ElementTree.parse(report_path).iter("testcase"))


@pytest.mark.skipif(bool(get_missing_requirement()), reason=get_missing_requirement() or "")
def test_gpu_paths_on_the_mock_runtime(subtests, tmp_path):
    result, cases = run_on_mock_runtime("tests/gpu", tmp_path / "report.xml")
    assert result.returncode == 0, result.stdout + result.stderr
    skipped = [(case, skip) for case in cases for skip in case.findall("skipped")]
    assert len(skipped) < len(cases), result.stdout
    for case, skip in skipped:
        with subtests.test(case.get("name")):
            pytest.skip(
                f"{case.get('name')} on the mock runtime: {skip.text or skip.get('message')}"
            )
