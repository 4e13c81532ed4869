"""Per-step records of a batch whose samples can be selected between steps."""

import torch
from torch import Tensor


class History:
    """Blocks of shape (steps, batch, ...), and the selections of samples that followed them.

    Selections are only applied by `gather`, so selecting at every step takes linear time.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Tensor, bool]] = []  # (block or index, whether it is an index)

    def __copy__(self) -> "History":
        history = History()
        history._entries = [*self._entries]
        return history

    def append(self, block: Tensor) -> None:
        self._entries.append((block, False))

    def select_samples(self, index: Tensor) -> None:
        if self._entries:
            self._entries.append((index, True))

    def drop_last_blocks(self, count: int) -> None:
        indices = []
        while count and self._entries:
            tensor, is_index = self._entries.pop()
            if is_index:
                indices.append(tensor)
            else:
                count -= 1
        if indices:
            combined = indices[0]
            for index in indices[1:]:
                combined = index[combined]
            self.select_samples(combined)

    def gather(self, *last_blocks: Tensor) -> Tensor:
        """Returns all blocks for the current samples, followed by `last_blocks`."""
        blocks = [*reversed(last_blocks)]
        index = None
        for tensor, is_index in reversed(self._entries):
            if is_index:
                # Autograd cannot save an index that was made under inference_mode.
                index = tensor.clone() if index is None else tensor[index]
            else:
                blocks.append(tensor if index is None else tensor.index_select(1, index))
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks[::-1])
