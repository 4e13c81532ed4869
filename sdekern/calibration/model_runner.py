"""Calibration for an `sk.Model`. It uses the sampling loop, so a fit sees what a run will see."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from .._util import record_tensor_reads
from ..engine import Sampler, StepInfo
from ..engine.run import get_loop
from ..kernels.noise import ID_LIMIT
from ..model import Model, clip_x0
from ..model.conditions import count_examples, map_per_sample_leaves, select_samples
from ..model.fingerprint import compute_output_fingerprint
from ..model.network import takes_integer_times
from ..plan import Plan
from ..processes import Level
from .example_order import Column, ExampleOrder
from .runner import CalibrationFields, CallRecorder, Runner, describe_weights

# Far from the ids that people sample, so that even the same seed gives them unseen noise.
FIRST_SAMPLE_ID = ID_LIMIT // 2


class ModelRunner(Runner):
    """`conditioning` has cond and uncond, and `guidance` has guidance and guidance_rescale."""

    sets_first_input = True

    def __init__(
        self,
        model: Model,
        shape: tuple[int, ...],
        seed: int,
        conditioning: dict[str, object],
        guidance: dict[str, float],
        batch_size: int,
    ) -> None:
        self._model = model
        self._shape = shape
        self._seed = seed
        self._conditioning = conditioning
        self._guidance = guidance
        self._example_count = count_examples(tuple(conditioning.values()))
        self._device = model.get_placement()[2]
        self.process = model.process
        self.prediction = model.prediction
        self.clip = model.clip
        self.threshold = model.threshold
        self.start = model.process.highest
        self.batch_size = batch_size
        self.sets_every_element = model.project is None
        self.is_conditioned = conditioning["cond"] is not None
        self.returns_difference = guidance.get("guidance", 1) != 1
        columns: list[Column] = []
        for value in conditioning.values() if self._example_count > 1 else ():
            map_per_sample_leaves(columns.append, value, self._example_count)
        self.examples = ExampleOrder(columns, seed)
        if self._example_count > 1:
            self._check_independence()
        x = self.get_noise(range(1)).to(self._device)
        cond = self._select_conditioning(range(1))["cond"]
        self.integer_timesteps = takes_integer_times(model, x, cond)
        self._weight_fields = describe_weights(self._find_networks(), named=False)

    def get_noise(self, trajectory_ids: range) -> Tensor:
        ids = range(FIRST_SAMPLE_ID + trajectory_ids.start, FIRST_SAMPLE_ID + trajectory_ids.stop)
        shape, dtype = (len(ids), *self._shape), self._model.get_placement()[0]
        noise = ops.randn(shape, seed=self._seed, ids=ids, dtype=dtype, device=self._device)
        network = self._model.bind(len(ids), self._select_conditioning(trajectory_ids)["cond"])
        return network.project(noise).cpu()

    def run_plan(
        self, plan: Plan, trajectory_ids: range, recorder: CallRecorder | None = None
    ) -> Tensor:
        sampler = Sampler(self._model, solver=plan)

        def run_batch(batch_ids: range) -> list[Tensor]:
            options = self._get_run_options(self.get_noise(batch_ids), batch_ids)
            callback = partial(self._record_call, batch_ids, recorder)
            return [sampler(**options, callback=callback).cpu()]

        return self.map_batches(run_batch, trajectory_ids)[0]

    def denoise(
        self, x: Tensor, levels: Sequence[Level], nfe: int, trajectory_ids: range
    ) -> list[Tensor]:
        sampler = Sampler(self._model, solver=self.build_denoising_plan(levels[-1]))

        def denoise_batch(batch_ids: range, batch: Tensor) -> list[Tensor]:
            run = sampler.start(**self._get_run_options(batch, batch_ids))
            with torch.no_grad(), self._model.enter_evaluation_mode():
                out, uncond, _ = get_loop(run).call_network()
                differences = [] if uncond is None else [out.to(x.dtype) - uncond]
                get_loop(run).apply_step(out, uncond, None)
            self.add_passes(len(batch_ids))
            return [tensor.cpu() for tensor in (run.x, *differences)]

        return self.map_batches(denoise_batch, trajectory_ids, x)

    def describe_setting(self, has_tensors: bool) -> CalibrationFields:
        fields = {"shape": self._shape, **self._weight_fields, **self._guidance}
        if has_tensors and not self.is_conditioned:
            fields["response"] = compute_output_fingerprint(self._model, self._shape)
        return fields

    def _check_independence(self) -> None:
        """The rows of `cond` may be the nodes of one graph, and not examples."""
        count = min(self._example_count, max(self.batch_size, 2))
        cond = select_samples(self._conditioning["cond"], slice(count), self._example_count)
        x = torch.empty(
            count, *self._shape, dtype=self._model.get_placement()[0], device=self._device
        )
        self._model.bind(count, cond).check_independence(x, "calibrate")

    def _get_run_options(self, x: Tensor, trajectory_ids: range) -> dict[str, Any]:
        conditioning = self._select_conditioning(trajectory_ids)
        return {"noise": x.to(self._device), "grad": False, **conditioning, **self._guidance}

    def _select_conditioning(self, trajectory_ids: range) -> dict[str, object]:
        if self._example_count == 1:
            return self._conditioning
        indices = torch.tensor(self.examples.get_indices(trajectory_ids), device="cpu")
        return {
            name: select_samples(value, indices, self._example_count)
            for name, value in self._conditioning.items()
        }

    def _find_networks(self) -> dict[str, nn.Module]:
        """The network's code may refer to modules that it runs only at some times, or never."""
        roots = self._model.get_root_modules()
        if len(roots) > 1:
            plan = self.build_grid_plan("ddim", "karras", 4)
            read = set(map(id, record_tensor_reads(partial(self.run_plan, plan, range(1)))[1]))
            used = [root for root in roots if not read.isdisjoint(map(id, root.parameters()))]
            roots = used or roots
        return {str(index): root for index, root in enumerate(roots)}

    def _record_call(
        self, trajectory_ids: range, recorder: CallRecorder | None, info: StepInfo
    ) -> None:
        self.add_passes(len(trajectory_ids))
        if recorder:
            x0 = clip_x0(info.x0, self.clip, self.threshold)
            recorder(trajectory_ids, info.call, (info.x.cpu(), x0.cpu()))
