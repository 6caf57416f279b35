"""The processes that train together: one, or those that `torchrun` started."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from fcnkit.models.engine import best_device


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1  # on this machine

    @property
    def is_main(self) -> bool:
        """One process alone writes files and reports."""
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """So that other machines need not see the first one's files."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]


@contextmanager
def join_world() -> Iterator[World]:
    if not (distributed.is_available() and distributed.is_torchelastic_launched()):
        yield World(best_device())
        return
    device = best_device(int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    if distributed.get_rank():
        logging.getLogger("fcnkit").setLevel(logging.ERROR)
    try:
        local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        yield World(device, distributed.get_rank(), distributed.get_world_size(), local_size)
    finally:
        distributed.destroy_process_group()
