"""Keeps a tensor in shared memory when `multiprocessing` sends it.

PyTorch moves a storage into shared memory of its own in order to send it. The sender's tensor would
then silently stop sharing with every other opening. So such a storage is sent as a `Shared`.
"""

from __future__ import annotations

import sys
from typing import Any

from devferry import _core
from devferry._after_import import after_import
from devferry._sharing import Shared, share


def _open_storage(handle: Shared) -> Any:
    return handle.open().untyped_storage()


def _reduce_storage(storage: Any) -> Any:
    torch = sys.modules["torch"]
    if storage.device.type == "cpu" and _core.is_shareable(storage.data_ptr(), storage.nbytes()):
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return _open_storage, (share(whole),)
    return torch.multiprocessing.reductions.reduce_storage(storage)


def _register() -> None:
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(sys.modules["torch"].UntypedStorage, _reduce_storage)


def install() -> None:
    after_import({"torch.multiprocessing": _register})
