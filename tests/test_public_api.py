"""Every public name is in the API reference, is fully typed, and documents its arguments."""

import inspect
import pkgutil
import re
import subprocess
import sys
from typing import Any, Unpack, get_origin

import pytest

import sdekern as sk
from tests.support import ROOT

PUBLIC_MODULES = [
    "sdekern",
    "sdekern.diffusers",
    "sdekern.distributed",
    "sdekern.grids",
    "sdekern.k_diffusion",
    "sdekern.ops",
    "sdekern.solvers",
]
# An entry of docs/api.md is `::: name`, optionally followed by the list of a class's members.
ENTRY_PATTERN = re.compile(r"^::: (\S+)\n(?: +options:\n +members: \[(.*)\])?", re.MULTILINE)
ENTRIES = {
    match[1]: None if match[2] is None else re.findall(r"\w+", match[2])
    for match in ENTRY_PATTERN.finditer((ROOT / "docs/api.md").read_text(encoding="utf-8"))
}


def list_members(cls, names):
    if names is None:
        names = [name for name in vars(cls) if name == "__call__" or not name.startswith("_")]
    return {name: getattr(cls, name) for name in names}


def collect_functions():
    """Return the functions and methods of the API reference, by name."""
    objects = {}
    for name, member_names in ENTRIES.items():
        objects[name] = value = pkgutil.resolve_name(name)
        if inspect.isclass(value):
            members = list_members(value, member_names)
            objects |= {f"{name}.{key}": member for key, member in members.items()}
    return {name: value for name, value in objects.items() if inspect.isroutine(value)}


FUNCTIONS = collect_functions()
# Users construct these classes. A scheduler's constructor is that of diffusers.
CONSTRUCTORS = {
    name: value
    for module in PUBLIC_MODULES
    for name in ENTRIES
    if name.rpartition(".")[0] == module
    and inspect.isclass(value := pkgutil.resolve_name(name))
    and not issubclass(value, Exception)
    and (module != "sdekern.diffusers" or name.endswith(".PlanScheduler"))
    and value is not sk.Plan
}
CALLABLES = FUNCTIONS | CONSTRUCTORS


def get_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def get_documented_arguments(function):
    """Return the names under Args. A class also has those of its base classes."""
    owners = function.__mro__ if inspect.isclass(function) else [function]
    docstrings = "\n\n".join(inspect.cleandoc(owner.__doc__ or "") for owner in owners)
    sections = re.findall(r"^(?:Keyword )?Args:\n((?: +.*\n?)+)", docstrings, re.MULTILINE)
    return set(re.findall(r"^    \*{0,2}(\w+):", "\n".join(sections), re.MULTILINE))


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_reference_lists_every_exported_name(module_name):
    module = pkgutil.resolve_name(module_name)
    exported = {name: getattr(module, name) for name in module.__all__}
    expected = {f"{module_name}.{name}" for name, value in exported.items() if callable(value)}
    assert expected and not expected - set(ENTRIES)


def test_reference_lists_every_named_solver():
    names = {f"sdekern.solvers.{type(solver).__name__}" for solver in sk.solvers.NAMED.values()}
    assert not names - set(ENTRIES)


@pytest.mark.parametrize("name", CALLABLES)
def test_parameters_are_typed(name):
    for parameter in get_parameters(CALLABLES[name]):
        assert parameter.annotation is not parameter.empty, parameter
        if parameter.kind is parameter.VAR_POSITIONAL:
            assert parameter.annotation not in (Any, object), parameter
        if parameter.kind is parameter.VAR_KEYWORD and parameter.name != "pipeline_arguments":
            assert get_origin(parameter.annotation) is Unpack, parameter


@pytest.mark.parametrize("name", FUNCTIONS)
def test_result_is_typed(name):
    annotation = inspect.signature(FUNCTIONS[name]).return_annotation
    assert annotation not in (inspect.Signature.empty, Any, "Any", object)


@pytest.mark.parametrize("name", ENTRIES)
def test_entry_has_a_docstring(name):
    value = pkgutil.resolve_name(name)
    # A dataclass or a named tuple without a docstring gets its signature as one.
    assert value.__doc__ and not value.__doc__.startswith(f"{value.__name__}(")


@pytest.mark.parametrize("name", CALLABLES)
def test_docstring_describes_every_parameter(name):
    expected = {parameter.name for parameter in get_parameters(CALLABLES[name])}
    assert not expected - get_documented_arguments(CALLABLES[name])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_describes_the_result(name):
    function = FUNCTIONS[name]
    docstring = inspect.getdoc(function)
    assert docstring
    if inspect.signature(function).return_annotation is not None:
        assert re.search(r"^(Returns|Yields):$", docstring, re.MULTILINE)


@pytest.mark.slow
def test_mypy_rejects_exactly_the_calls_with_a_wrong_keyword(tmp_path):
    calls = [
        "sk.sample(model, (1, 2), {})",
        "sk.invert(model, x, {})",
        "sampler((1, 2), {})",
        "sampler.start((1, 2), {})",
        "sampler.rollout((1, 2), {})",
        "sampler.steer((1, 2), torch.sin, {})",
        "model.loss(x, {})",
        "sk.check(model, x, {})",
        "sk.log_likelihood(model, x, {})",
        "sk.bits_per_dim(model, x, {})",
        "sk.sample_with_log_prob(model, (1, 2), {})",
        "sk.Likelihood(model)(x, {})",
        "sk.calibrate(model, (1, 2), {})",
        "sk.ops.randn((1, 2), {})",
    ]
    lines = [
        "import torch",
        "import sdekern as sk",
        "def use(model: sk.Model, sampler: sk.Sampler, x: torch.Tensor) -> None:",
        *("    " + call.format(keyword) for call in calls for keyword in ("seed=0", "sead=0")),
    ]
    program = tmp_path / "program.py"
    program.write_text("\n".join(lines), encoding="utf-8")
    command = [sys.executable, "-m", "mypy", str(program)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    actual = {int(number) for number in re.findall(r"program.py:(\d+): error", output)}
    assert actual == {number for number, line in enumerate(lines, 1) if "sead" in line}, output
