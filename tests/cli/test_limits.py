import pytest
import torch

from sdekern.cli import main
from tests.cli.commands import contents, sample


def test_an_excessive_count_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit):
        sample(tmp_path / "out", "-n", 10**12)
    assert "at most 100,000,000" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_demo_replaces_no_file_of_the_user(tmp_path, capsys):
    (tmp_path / "mine.png").write_text("mine")
    assert main(["demo", "-o", str(tmp_path / "mine.png")]) == 1
    assert "not replaced" in capsys.readouterr().err
    assert (tmp_path / "mine.png").read_text() == "mine"


def test_a_factory_may_leave_its_network_in_training_mode(tmp_path):
    from tests.cli.models import UNRULY

    before = {name: value.clone() for name, value in UNRULY.train().state_dict().items()}
    assert sample(tmp_path / "training", model="unruly") == 0
    torch.testing.assert_close(UNRULY.state_dict(), before, rtol=0, atol=0)
    assert UNRULY.training
    UNRULY.eval()
    assert sample(tmp_path / "evaluating", model="unruly") == 0
    assert contents(tmp_path / "training") == contents(tmp_path / "evaluating")
