"""Fused schedulers with tables on the device: values, and no synchronization in a step."""

import pytest
import torch

from tests.diffusers.support import (
    COG_DDIM,
    COG_DPM,
    DDIM,
    EDM_DPM,
    EDM_EULER,
    LCM,
    PNDM,
    fused,
    run,
    seeded,
)
from tests.gpu.support import assert_close, count


@pytest.mark.parametrize("name", [DDIM, PNDM, LCM, EDM_DPM, EDM_EULER, COG_DDIM, COG_DPM])
def test_image_to_image_in_inference_mode(name):
    image, results, syncs = torch.randn(2, 8), [], []
    for device in ("cpu", "cuda", "cuda"):
        scheduler = getattr(fused, name)()
        scheduler.kernel_noise = True
        with torch.inference_mode():
            scheduler.set_timesteps(8, device=device)
            x, times = image.to(device), scheduler.timesteps
            x = scheduler.add_noise(x, x.cos(), times[:1])

            def steps(scheduler=scheduler, x=x, times=times):
                generators = [seeded(1), seeded(2)]
                results.append(run(scheduler, x, lambda x, t: x.sin(), generators, times)[-1][0])

            syncs.append(count(steps).syncs)
    assert_close(results[-1], results[0])
    assert syncs[-1] <= 1  # add_noise has moved alphas_cumprod there
