"""Counts launches and synchronizations, on a GPU or the mock runtime, and compares with the CPU."""

import copy
from dataclasses import replace
from typing import NamedTuple

import torch

from tests.gpu import standin


class Counts(NamedTuple):
    launches: int  # of kernels, copies and graphs
    syncs: int

    def __sub__(self, other):
        return Counts(self.launches - other.launches, self.syncs - other.syncs)


def count(function):
    """The launches and host-device synchronizations of one call of `function`."""
    if not standin.ACTIVE:
        return _count_with_profiler(function) - _count_with_profiler(lambda: None)
    before = Counts(*map(standin.read, Counts._fields))
    function()
    return Counts(*map(standin.read, Counts._fields)) - before


def get_launch_target(function):
    """The device index and stream identifier of the last launch of `function`.

    Compare the identifier only with others from this function: the profiler has its own numbering.
    """
    if standin.ACTIVE:
        function()
        return standin.read("last_device"), standin.read("last_stream")
    last = max(_select_device_events(_profile_events(function)), key=lambda event: event.id)
    return last.device_index, last.device_resource_id


def get_initialized_devices():
    """The indices of the devices on which this process has created a context."""
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def count_second_call(function):
    """The counts of a second call, after compilation and uploads."""
    function()
    return count(function)


def copy_to_cpu(model):
    return replace(model, net=copy.deepcopy(model.net).cpu())


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def _profile_events(function):
    with torch.profiler.profile() as profile:
        function()
    return profile.events()


def _select_device_events(events):
    return [event for event in events if event.device_type == torch.autograd.DeviceType.CUDA]


def _count_with_profiler(function):
    events = _profile_events(function)
    # The kernels of one graph replay share a correlation id, so the replay counts as one launch.
    correlation_ids = {event.id for event in _select_device_events(events)}
    return Counts(len(correlation_ids), sum("Synchronize" in event.name for event in events))
