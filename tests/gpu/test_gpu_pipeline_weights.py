"""A pipeline's plan detects GPU weights that were written through `.data`."""

import pytest
import torch

from sdekern.model.fingerprint import get_weight_fingerprint
from sdekern.plan.calibration import Calibration
from tests.gpu.support import count_second_call

diffusers = pytest.importorskip("diffusers")

from sdekern.diffusers.pipelines.call import PipelineCall  # noqa: E402
from tests.diffusers.small_pipelines import ToyPipeline  # noqa: E402


def create_pipeline(layer_count):
    layers = [torch.nn.Linear(8, 8) for _ in range(layer_count)]
    unet = torch.nn.Sequential(*layers, torch.nn.Linear(8, 8).bfloat16()).cuda()
    weights = {"weights": (get_weight_fingerprint(unet, False).values,), "networks": ("unet",)}
    record = Calibration((8,), 1.0, 0.0, 0, 0.0, "", 0.0, **weights)
    return ToyPipeline(unet, diffusers.DDIMScheduler()), record


def test_a_write_through_data_is_detected_at_the_next_call():
    pipe, record = create_pipeline(3)
    assert PipelineCall(pipe, {}).find_other_weights(record) is None
    weight = pipe.unet[1].weight
    original = weight.detach().clone()
    weight.data += 0.3
    assert "other weights" in PipelineCall(pipe, {}).find_other_weights(record)
    weight.data.copy_(original)
    assert PipelineCall(pipe, {}).find_other_weights(record) is None


@pytest.mark.parametrize("layer_count", [2, 20])
def test_the_check_synchronizes_once_for_any_number_of_plans(layer_count):
    pipe, record = create_pipeline(layer_count)

    def check_three_plans():
        call = PipelineCall(pipe, {})
        assert not any(call.find_other_weights(record) for _ in range(3))

    counts = count_second_call(check_three_plans)
    assert counts.syncs == 1
    assert counts.launches <= 4
