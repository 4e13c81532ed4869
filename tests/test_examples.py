import re
import runpy

import pytest
from PIL import Image

from tests.support import ROOT


def run_example(name, iterations, tmp_path, capsys):
    """Run an example, and return the numbers that it prints."""
    plot = tmp_path / "plot.png"
    main = runpy.run_path(str(ROOT / "examples" / name))["main"]
    main(["--iterations", str(iterations), "-o", str(plot)])
    assert Image.open(plot).width > 500
    return map(float, re.findall(r": (-?[\d.]+)", capsys.readouterr().out))


def test_density_is_normalised_and_fits_better_than_a_gaussian(tmp_path, capsys):
    log_density, probability = run_example("density.py", 600, tmp_path, capsys)
    assert probability == pytest.approx(1, abs=0.02)
    assert log_density > -1.8  # the best Gaussian gives about -1.94


def test_policy_passes_on_both_sides_and_reaches_the_goal(tmp_path, capsys):
    clear_percent, above_percent, goal_error = run_example("policy.py", 1200, tmp_path, capsys)
    assert clear_percent > 90 and 35 < above_percent < 65
    assert goal_error < 0.06  # a policy that ignored the goal would have an error of 0.25


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("inverse_problem.py", "of the covariance 0.0"),
        ("imputation.py", "conditional: 0.0"),
        ("server.py", "20 requests equal their solo runs"),
        ("policy_gradient.py", "after"),
    ],
)
def test_example_passes_its_assertions(name, expected_text, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert expected_text in capsys.readouterr().out
