"""A batching server: requests arrive at any time, and each iteration makes one network call."""

import asyncio
from typing import Unpack

from torch import Tensor

import sdekern as sk
from sdekern.engine import Run, RunOptions


class Server:
    def __init__(self, model: sk.Model, max_batch_size: int = 32) -> None:
        self.model = model
        self.max_batch_size = max_batch_size
        self.call_count = 0
        self._pending: dict[Run[Tensor], asyncio.Event] = {}
        self._arrived = asyncio.Event()

    async def sample(
        self, shape: tuple[int, ...], steps: int, solver: str, **options: Unpack[RunOptions[Tensor]]
    ) -> Tensor:
        run = sk.Sampler(self.model, steps, solver).start(shape, **options)
        self._pending[run] = finished = asyncio.Event()
        self._arrived.set()
        await finished.wait()
        return run.x  # a non-finite sample raises here, only for its own request

    async def serve(self) -> None:
        while await self._arrived.wait():
            batch = list(self._pending)[: self.max_batch_size]
            await asyncio.to_thread(sk.advance, batch)
            self.call_count += 1
            for run in batch:
                if run.done:
                    self._pending.pop(run).set()
            if not self._pending:
                self._arrived.clear()


async def main() -> None:
    model = sk.GaussianMixture.random(8).model(sk.VP())
    server = Server(model)

    async def send_request(seed: int) -> int:
        await asyncio.sleep(seed / 1000)
        steps = 10 + seed
        solver = ("unipc", "ddpm")[seed % 2]
        x = await server.sample((1, 8), steps, solver, seed=seed)
        expected = sk.sample(model, (1, 8), steps=steps, solver=solver, seed=seed)
        assert (x - expected).abs().max() < 1e-3
        return steps

    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(server.serve())
        steps = await asyncio.gather(*map(send_request, range(20)))
        serving.cancel()
    print(
        f"20 requests equal their solo runs, in {server.call_count} network calls "
        f"for {sum(steps)} steps"
    )


if __name__ == "__main__":
    asyncio.run(main())
