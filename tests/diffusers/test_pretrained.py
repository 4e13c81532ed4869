import json

import numpy as np
import pytest
import torch
from PIL import Image

import sdekern as sk
from sdekern.cli import main

diffusers = pytest.importorskip("diffusers")
SHAPE = (3, 8, 8)


def save_pipeline(directory, schedule=None, safe=True, **options):
    unet = diffusers.UNet2DModel(
        **{"sample_size": 8, "out_channels": 3} | options,
        block_out_channels=(8,),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, **schedule or {})
    diffusers.DDPMPipeline(unet, scheduler).save_pretrained(directory, safe_serialization=safe)
    return unet.eval(), scheduler


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "schedule",
    [
        {},
        {"prediction_type": "v_prediction", "beta_schedule": "squaredcos_cap_v2"},
        {"prediction_type": "sample", "beta_schedule": "scaled_linear", "beta_end": 0.012},
    ],
)
def test_a_directory_gives_the_samples_of_diffusers(tmp_path, schedule):
    unet, scheduler = save_pipeline(tmp_path, schedule)
    model = sk.from_pretrained(tmp_path)
    assert model.shape == SHAPE and not model.net.training
    x = noise = torch.randn(2, *SHAPE)
    scheduler.set_timesteps(4)
    with torch.no_grad():
        for time in scheduler.timesteps:
            x = scheduler.step(unet(x, time).sample, time, x).prev_sample
    actual = sk.sample(model, noise=noise, solver="ddim", grid=scheduler.timesteps)
    assert (actual - x).norm() < 1e-3 * x.norm()


def test_shape_variance_and_dtype_are_read(tmp_path):
    save_pipeline(tmp_path, sample_size=(4, 8), out_channels=6)
    model = sk.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert model.shape == (3, 4, 8) and model.learned_variance
    assert model.get_placement()[:2] == (torch.float32, torch.bfloat16)


def test_early_checkpoints_keep_everything_at_the_top(tmp_path):
    save_pipeline(tmp_path)
    for path in list(tmp_path.glob("*/*")):
        path.rename(tmp_path / path.name)
    edit(tmp_path / "scheduler_config.json", predict_epsilon=False)
    assert sk.from_pretrained(tmp_path).prediction == "x0"


def test_a_hub_name_fetches_neither_pickles_nor_code(tmp_path, monkeypatch):
    from huggingface_hub.utils import filter_repo_objects

    save_pipeline(tmp_path)
    expected = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")]
    offered = [*expected, "pipeline.py", "unet/diffusion_pytorch_model.bin", "model.ckpt"]
    fetched = []

    def download(name, allow_patterns):
        if name != "someone/model":
            raise OSError("404")
        fetched.extend(filter_repo_objects(offered, allow_patterns=allow_patterns))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert sk.from_pretrained("someone/model").shape == SHAPE
    assert fetched == expected
    with pytest.raises(FileNotFoundError, match="someone/typo is neither a folder nor"):
        sk.from_pretrained("someone/typo")


def test_pickled_weights_are_rejected(tmp_path):
    save_pipeline(tmp_path, safe=False)
    with pytest.raises(FileNotFoundError, match="Pickled weights are never loaded"):
        sk.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "also has vqvae"),
        ("unet/config.json", {"_class_name": "Custom"}, "has Custom"),
        ("unet/config.json", {"layers_per_block": 2}, "lacks weights"),
        ("scheduler/scheduler_config.json", {"prediction_type": "flow"}, "unknown prediction_type"),
        ("scheduler/scheduler_config.json", {"use_flow_sigmas": True}, "use_flow_sigmas=True"),
        ("scheduler/scheduler_config.json", {"timestep_type": "continuous"}, "timestep_type="),
    ],
)
def test_other_kinds_of_model_are_rejected(tmp_path, file, changes, message):
    save_pipeline(tmp_path)
    edit(tmp_path / file, **changes)
    with pytest.raises(ValueError, match=message):
        sk.from_pretrained(tmp_path)


def test_the_commands_take_a_directory(tmp_path, capsys):
    directory, out, table = (str(tmp_path / name) for name in ("model", "out", "scores.csv"))
    save_pipeline(directory, {"prediction_type": "v_prediction"})
    assert main(["sample", directory, "-n", "2", "--steps", "3", "-o", out, "--device", "cpu"]) == 0
    x = sk.sample(sk.from_pretrained(directory), (2, *SHAPE), steps=3, seed=0)
    expected = (x[1].clamp(-1, 1).permute(1, 2, 0) + 1) * 127.5
    np.testing.assert_allclose(Image.open(f"{out}/000001.png"), expected, atol=0.501)
    assert main(["likelihood", directory, out, "--steps", "4", "-o", table]) == 0
    assert "2 images: mean" in capsys.readouterr().out


@pytest.mark.parametrize(
    "clipping",
    [
        {"clip_sample": True},
        {"clip_sample": True, "clip_sample_range": 0.5},
        {"thresholding": True},
        {"thresholding": True, "sample_max_value": 3.0, "dynamic_thresholding_ratio": 0.8},
    ],
)
def test_sampling_clips_as_the_directory_says(tmp_path, clipping):
    unet, _ = save_pipeline(tmp_path)
    edit(tmp_path / "scheduler/scheduler_config.json", **clipping)
    scheduler = diffusers.DDIMScheduler.from_pretrained(tmp_path, subfolder="scheduler")
    scheduler.set_timesteps(4)
    x = noise = torch.randn(2, *SHAPE)
    with torch.no_grad():
        for time in scheduler.timesteps:
            x = scheduler.step(unet(x, time).sample, time, x).prev_sample
    model, unmodified = sk.from_pretrained(tmp_path), sk.from_pretrained(tmp_path, clip=False)
    actual = sk.sample(model, noise=noise, solver="ddim", grid=scheduler.timesteps)
    torch.testing.assert_close(actual, x, rtol=0, atol=2e-3)
    assert sk.sample(model, noise=noise, steps=5).abs().max() <= 1
    assert sk.sample(unmodified, noise=noise, steps=5).abs().max() > 10
    # A solver's own bound comes first, and a plan runs as it was made.
    own = sk.sample(model, noise=noise, steps=5, solver=sk.solvers.UniPC(clip=7.0))
    assert own.abs().max() == 7
    assert sk.sample(model, noise=noise, solver=sk.Sampler(unmodified, 5).plan).abs().max() > 10


@pytest.mark.parametrize(
    ("variant", "config", "clip"),
    [
        ("DDPMScheduler", {}, 1.0),
        ("DPMSolverMultistepScheduler", {}, None),
        ("EulerDiscreteScheduler", {"clip_sample": True}, None),  # a key that Euler ignores
    ],
)
def test_clipping_is_read_as_the_scheduler_would(tmp_path, variant, config, clip):
    save_pipeline(tmp_path)
    config = config | {"_class_name": variant, "beta_schedule": "linear"}
    (tmp_path / "scheduler/scheduler_config.json").write_text(json.dumps(config))
    assert sk.from_pretrained(tmp_path).clip == clip
    assert sk.from_pretrained(tmp_path, clip=2.5).clip == 2.5


def test_a_learned_time_embedding_gets_indices(tmp_path):
    save_pipeline(tmp_path, time_embedding_type="learned", num_train_timesteps=1000)
    assert sk.sample(sk.from_pretrained(tmp_path), (1, *SHAPE), steps=3).isfinite().all()


def test_the_command_line_clips_and_records_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_pipeline("model")
    edit(
        tmp_path / "model/scheduler/scheduler_config.json", clip_sample=True, clip_sample_range=0.5
    )

    def get_max_pixel(out, *options):
        assert main(["sample", "model", "--steps", "3", "-o", out, "-n", "1", *options]) == 0
        return np.asarray(Image.open(f"{out}/000000.png")).max()

    assert get_max_pixel("own") == 191 and get_max_pixel(
        "own", "--clip", "0.5", "--grid", "quadratic"
    )
    assert get_max_pixel("none", "--clip", "none") == 255
    assert get_max_pixel("less", "--clip", "0.25") == 159
    assert main(["sample", "model", "--steps", "3", "-o", "own", "--clip", "none"]) == 1
    assert "--clip is 0.5 there and not set now" in capsys.readouterr().err


def test_a_file_is_not_taken_for_a_hub_name(tmp_path):
    (tmp_path / "own.pt").touch()
    with pytest.raises(ValueError, match=r"own\.pt is a file"):
        sk.from_pretrained(tmp_path / "own.pt")


def test_a_class_conditional_directory_from_the_command_line(tmp_path, capsys):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(4, num_class_embeds=4, **blocks, **sizes)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path / "model")
    line = ["sample", str(tmp_path / "model"), "-o", str(tmp_path / "out"), "-n", "2"]
    for options, message in (([], "needs class labels"), (["--classes", "5"], "but not 4")):
        assert main([*line, "--device", "cpu", *options]) == 1
        assert message in capsys.readouterr().err
    guided = ["--classes", "3", "--guidance", "2", "--null-class", "3"]
    assert main([*line, "--device", "cpu", "--steps", "2", *guided]) == 0
