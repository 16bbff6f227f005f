"""Hands a few numbers from the device to the host without waiting for the work that is queued after them."""

import torch


class Readback:
    def __init__(self, count: int, device: torch.device) -> None:
        is_gpu = device.type != "cpu"
        self.memory = torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=is_gpu)
        self._written = torch.get_device_module(device).Event() if is_gpu else None

    def mark(self, stream: torch.Stream | None) -> None:
        """Says that whatever writes `memory` has been queued on the stream."""
        if self._written is not None:
            self._written.record(stream)

    def read(self) -> list[int]:
        if self._written is not None:
            self._written.synchronize()
        return self.memory.tolist()
