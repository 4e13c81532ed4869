"""Benchmark results as JSON, with a description of the machine and the package versions."""

import json
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

import sdekern

RESULTS = Path(__file__).resolve().parent / "results"
PACKAGES = ("sdekern", "torch", "triton", "diffusers", "k-diffusion", "zuko")


def format_shape(shape):
    return "×".join(map(str, shape))


@cache
def describe_machine(device):
    device = torch.device(device)
    installed = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions()
    }
    installed["sdekern"] = sdekern.__version__  # an editable install's metadata can be outdated
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else _describe_processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
    }


def write_results(path, device, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = ",\n".join(f"  {json.dumps(record, ensure_ascii=False)}" for record in records)
    machine = json.dumps(describe_machine(device))
    # Replaced atomically, so that an interrupt leaves the last complete file.
    temporary_path = path.with_suffix(".partial")
    temporary_path.write_text(
        f'{{"machine": {machine},\n "records": [\n{lines}\n]}}\n', encoding="utf-8"
    )
    temporary_path.replace(path)


def read_results(path):
    return json.loads(path.read_text(encoding="utf-8"))


def _describe_processor():
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
