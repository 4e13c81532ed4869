"""The recipes of the docs that tests/test_docs.py does not run."""

import math
import re

import pytest
import torch

import sdekern as sk
from tests.support import ROOT


@pytest.mark.slow
def test_onnx_example_runs(tmp_path, monkeypatch):
    for package in ("onnx", "onnxscript", "onnxruntime"):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "small-networks.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```py(?:thon)?\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    exec(blocks[0] + next(block for block in blocks if "onnx" in block), {"__name__": "__main__"})


@pytest.mark.parametrize("cond", [2.0, {"scale": 2.0}])
def test_documented_wrappers_match_the_exact_model(cond):
    mixture = sk.GaussianMixture.random(2)
    score = mixture.model(sk.VE(), "score").net
    velocity = mixture.model(sk.Flow(), "velocity").net
    nets = [
        lambda x, t, scale: scale / 2 * score(x, 0.01 * 5000**t),
        lambda x, t, scale: scale / 2 * velocity(x, t / 1000),
        lambda x, t, scale: -scale / 2 * velocity(x, 1 - t),
    ]
    page = (ROOT / "docs" / "your-network.md").read_text(encoding="utf-8")
    for net, row in zip(nets, re.findall(r"`(sk\.Model\(lambda.*)` \|", page), strict=True):
        model = eval(row, {"sk": sk, "math": math, "net": net, "low": 0.01, "high": 50})
        exact = mixture.model(model.process, model.prediction)
        actual = sk.sample(model, (4, 2), cond=cond, seed=0, dtype=torch.float64)
        torch.testing.assert_close(actual, sk.sample(exact, (4, 2), seed=0, dtype=torch.float64))
