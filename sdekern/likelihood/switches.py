"""Process-wide torch settings that autodiff changes temporarily, shared safely between threads."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack

from torch.backends import mha
from torch.nn.attention import SDPBackend, sdpa_kernel

# Torch has one forward-mode level for all threads, and `.backward()` needs frozen parameters.
AUTODIFF_LOCK = threading.RLock()


class _SharedSwitch:
    """A reference-counted context: the first thread applies the setting, the last restores it."""

    def __init__(self, apply_setting: Callable[[ExitStack], None]) -> None:
        self._apply_setting = apply_setting
        self._lock = threading.Lock()
        self._reference_count = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._apply_setting(self._restore)
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._restore.close()


@_SharedSwitch
def use_unfused_attention(restore: ExitStack) -> None:
    """Fused attention kernels have no forward-mode rule and no second derivative."""
    restore.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    restore.enter_context(sdpa_kernel(SDPBackend.MATH))


@_SharedSwitch
def ignore_vmap_warning(restore: ExitStack) -> None:
    """vmap loops over an operator that has no batching rule, as the fallback strategy would."""
    restore.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "There is a performance drop")
