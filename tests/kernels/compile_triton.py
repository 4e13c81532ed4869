"""Compiles the launches that the Triton back end would make, for GPUs that are not here.

It runs as its own process, because the interpreter is chosen when Triton is imported.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from sdekern.kernels import MAX_HISTORY, Distribution, backends, pack_coefficients
from sdekern.kernels.triton import TritonBackend, common

TARGETS = [GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)]
launched = []


class MockDriver:
    """Enough of a driver for Triton to compile a call as it would on a GPU."""

    def __init__(self, target):
        self.get_current_device = lambda: TARGETS.index(target)
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: target


def compile_all(target):
    triton.runtime.driver.set_active(MockDriver(target))
    backend, x = TritonBackend(), torch.zeros(4, 64)
    backend.step(pack_coefficients([(1, 1, 0, 0)]), x, x, [x], [], None, None)
    if target.backend == "cuda":
        ptx = launched[-1].asm["ptx"]
        # x, out, uncond and four history; then each of six outputs.
        assert ptx.count("ld.global.v4.b32") >= 7, "float32 loads are not 16 bytes wide"
        assert ptx.count("st.global.v4.b32") >= 6, "float32 stores are not 16 bytes wide"
    backend.fill(x, False, Distribution.NORMAL, (1, 0, 256), 1, None)
    backend.fill(x, False, Distribution.UNIFORM, (1, 0, 256), 1, None)
    backends._run_all_kernels(backend, x.device, 131)  # every kernel, on samples of an odd size
    if target is TARGETS[0]:
        x, table = x.double(), torch.tensor(pack_coefficients([(1,) * (4 + MAX_HISTORY)])).double()
        backend.step(table, x, x, [x], [x] * MAX_HISTORY, None, None)
    for kernel in launched:
        assert kernel.asm.get("cubin") or kernel.asm.get("hsaco")
        assert kernel.metadata.target == target
    print(target.arch, *sorted({kernel.name for kernel in launched}))


def main():
    CompiledKernel.run = lambda kernel, *arguments: launched.append(kernel)
    CompiledKernel.launch_metadata = lambda kernel, *arguments: None
    common.current_device = lambda: -1  # that of the CPU tensors here
    for target in TARGETS:
        # A process of its own, since a variant is compiled once for a device.
        process = torch.multiprocessing.get_context("fork").Process(
            target=compile_all, args=[target]
        )
        process.start()
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main()
