"""`evaluate_plan` against the same calls made by hand."""

import copy
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

from tests.diffusers import small_pipelines as small
from tests.diffusers.pipelines.test_pipelines import pixel_pipeline
from tests.diffusers.pipelines.test_plan_scheduler_serving import (
    NFE,
    STEPS,
    create_solver_plan,
    install_plan,
)
from tests.diffusers.small_pipelines import latents
from tests.diffusers.support import diffusers, fused, seeded

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def compute_rms(first, second):
    return float((first.double() - second.double()).square().mean().sqrt())


def learn_plan(pipe, arguments):
    fused.accelerate(pipe, nfe=NFE, recorded_samples=2)
    for seed in (100, 101):
        latents(pipe, STEPS, seed, **arguments)
    (plan,) = fused.get_status(pipe).plans
    fused.restore(pipe)
    return plan


def create_plan(kind, pipe, arguments):
    if kind == "learned":
        return learn_plan(pipe, arguments)
    plan = install_plan(pipe, arguments, STEPS if kind == "version 4" else None)
    fused.restore(pipe)
    return plan


@pytest.fixture(scope="module")
def text_pipeline():
    torch.manual_seed(0)
    pipe, arguments = small.with_text_encoder()
    pipe.scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1, **small.SD_BETAS)
    return pipe, arguments, learn_plan(pipe, arguments)


@pytest.mark.parametrize("kind", ["learned", "version 4", "ODE"])
@pytest.mark.parametrize("builder", [small.sd3, small.wan])
def test_errors_are_those_of_each_example_in_order(builder, kind):
    pipe, arguments = builder()
    plan = create_plan(kind, pipe, arguments)
    embeddings = torch.randn(2, 3, small.WIDTH)[[0, 1, 0]]
    steps = {"num_inference_steps": STEPS} if kind == "ODE" else {}
    examples = arguments | {"prompt_embeds": embeddings}
    report = fused.evaluate_plan(pipe, plan, seed=7, progress=False, **examples, **steps)

    def run_examples(steps):
        calls = (arguments | {"prompt_embeds": example} for example in embeddings.split(1))
        return [latents(pipe, steps, 7 + index, **call) for index, call in enumerate(calls)]

    references = run_examples(STEPS)
    fused.accelerate(pipe, plan=plan)
    expected = list(map(compute_rms, run_examples(NFE if steps else STEPS), references))
    assert min(expected) > 0
    assert report.errors.tolist() == pytest.approx(expected, rel=1e-6)
    assert [(status.nfe, status.fallback_reason) for status in report.statuses] == [(NFE, None)] * 3
    assert f"mean {np.mean(expected):.3g}, median {np.median(expected):.3g}" in str(report)
    assert f"maximum {max(expected):.3g} (example {np.argmax(expected)})" in str(report)


def test_a_fallback_is_reported_with_its_reason(text_pipeline):
    pipe, _, plan = text_pipeline
    report = fused.evaluate_plan(pipe, plan, prompt="a cat", guidance_scale=[3.0, 9.0, 3.0])
    assert (report.errors > 0).tolist() == [True, False, True]
    assert "1 fell back (examples 1)" in str(report)
    assert "guidance_scale=3, got 9" in str(report)
    report = fused.evaluate_plan(pipe, plan, check=False, prompt="a cat", guidance_scale=9.0)
    assert report.errors[0] > 0


def test_the_sheet_shows_the_worst_pairs_by_the_metric(text_pipeline, tmp_path):
    pipe, arguments, plan = text_pipeline
    pairs, errors = [], iter([0.1, float("nan"), 0.3])

    def record_pair(image, reference):
        pairs.append((image, reference))
        return torch.tensor(next(errors))

    prompts = ["a cat", "a dog", "a hen"]
    report = fused.evaluate_plan(pipe, plan, record_pair, **arguments | {"prompt": prompts})
    assert report.worst_indices == [1, 2, 0]
    reference = pipe("a hen", num_inference_steps=STEPS, guidance_scale=3.0, generator=seeded(2))
    assert pairs[2][1] == reference.images[0]
    report.save_sheet(tmp_path / "sheet.png", count=2)
    sheet = np.asarray(Image.open(tmp_path / "sheet.png"))
    assert sheet.shape == (440, 408, 3)
    for row, index in enumerate([1, 2]):
        for column, image in enumerate(pairs[index]):
            tile = sheet[24 + 216 * row :, 8 + 200 * column :][:192:24, :192:24]
            assert np.array_equal(tile, image)
    with pytest.raises(ValueError, match="image suffix"):
        report.save_sheet(tmp_path / "sheet.txt")


def test_an_unconditional_pipeline_takes_a_sample_count():
    pipe = pixel_pipeline(diffusers.DDIMPipeline)
    plan = create_solver_plan(pipe.scheduler)
    options = {"num_inference_steps": 5, "progress": False}
    errors = fused.evaluate_plan(pipe, plan, **options).errors
    assert len(set(errors)) == 16
    for count in ({"sample_count": 2}, {"batch_size": 2}):
        assert fused.evaluate_plan(pipe, plan, **options, **count).errors.tolist() == [*errors[:2]]
    reference = torch.from_numpy(latents(pipe, 5, 1))
    image = torch.from_numpy(latents(fused.accelerate(pipe, plan=plan), NFE, 1))
    assert errors[1] == pytest.approx(2 * compute_rms(image, reference))


def test_a_sheet_shows_three_frames_of_a_video(tmp_path):
    class VideoPipeline(small.ToyPipeline):
        def __call__(self, num_inference_steps, generator, output_type="pil"):
            (x,) = super().__call__(num_inference_steps, generator)
            frames = [Image.new("L", (192, 100), 10 * index) for index in range(5)]
            return (x if output_type == "latent" else [frames],)

    pipe = VideoPipeline(small.Function(lambda x, t: x), diffusers.DDIMScheduler())
    plan = create_solver_plan(pipe.scheduler)
    report = fused.evaluate_plan(pipe, plan, sample_count=1, num_inference_steps=5)
    report.save_sheet(tmp_path / "sheet.png")
    line = np.asarray(Image.open(tmp_path / "sheet.png"))[50, 100::192, 0]
    assert line.tolist() == [0, 20, 40] * 2


def test_a_modular_pipeline_is_evaluated_without_progress_bars(capsys, tmp_path):
    donor, arguments = small.flux(height=64, width=64)
    pipe = diffusers.modular_pipelines.FluxAutoBlocks().sub_blocks["denoise"].init_pipeline()
    transformer = donor.transformer.from_config(donor.transformer.config, in_channels=64)
    pipe.update_components(transformer=transformer, scheduler=donor.scheduler)
    plan = create_solver_plan(pipe.scheduler)
    capsys.readouterr()
    options = {"num_inference_steps": STEPS, "sample_count": 2, "progress": False}
    report = fused.evaluate_plan(pipe, plan, **options, **arguments)
    assert "it/s" not in capsys.readouterr().err
    call = arguments | {"output": "latents"}
    reference = pipe(**call, num_inference_steps=STEPS, generator=seeded(1))
    image = fused.accelerate(pipe, plan=plan)(**call, num_inference_steps=NFE, generator=seeded(1))
    assert report.errors[1] == pytest.approx(compute_rms(image, reference))
    with pytest.raises(ValueError, match="decoding blocks"):
        report.save_sheet(tmp_path / "sheet.png")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("state", ["unmodified", "learning", "plan", "scheduler"])
def test_the_pipeline_is_left_as_it_was(text_pipeline, state, fails):
    pipe, arguments, plan = text_pipeline
    expected = fused.evaluate_plan(pipe, plan, **arguments).errors
    pipe = copy.deepcopy(pipe)
    if state != "unmodified":
        solver_plan = create_solver_plan(pipe.scheduler)
        options = {"learning": {"nfe": 3, "recorded_samples": 2}, "plan": {"plan": plan}}
        fused.accelerate(pipe, **options.get(state, {"plan": solver_plan}))
    latents(pipe, 5, **arguments)

    def get_state():
        attributes = [dict(vars(owner)) for owner in (pipe, pipe.unet)]
        return attributes, pipe.scheduler.timesteps.tolist(), fused.get_status(pipe)

    before = get_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            fused.evaluate_plan(pipe, plan, lambda *_: 1 / 0, **arguments)
    else:
        report = fused.evaluate_plan(pipe, plan, sample_count=3, **arguments)
        assert report.errors[0] == expected[0]
    assert get_state() == before


def test_the_outputs_of_earlier_examples_are_released(text_pipeline):
    pipe, arguments, plan = text_pipeline
    references, live_counts = [], []

    def count_live_images(image, reference):
        references.extend(map(weakref.ref, (image, reference)))
        live_counts.append(sum(reference() is not None for reference in references))
        return 0

    fused.evaluate_plan(pipe, plan, count_live_images, sample_count=4, **arguments)
    assert live_counts == [2] * 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"promt": "a"}, TypeError, "no argument named promt"),
        ({"generator": seeded()}, ValueError, "takes no generator"),
        ({"prompt": ["a", "b"], "negative_prompt": ["a", "b", "c"]}, ValueError, "same number"),
        ({"prompt": []}, ValueError, "same number"),
        ({"sample_count": 0}, ValueError, "sample_count"),
        ({"seed": -1}, ValueError, "seed"),
        ({"metric": "lpips"}, TypeError, "metric must be"),
        ({"plan": "plan.json"}, TypeError, "plan must be"),
    ],
)
def test_bad_arguments_raise(text_pipeline, change, error, message):
    pipe, arguments, plan = text_pipeline
    with pytest.raises(error, match=message):
        fused.evaluate_plan(pipe, **arguments | {"plan": plan} | change)
