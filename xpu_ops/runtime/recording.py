"""Records calls of the kernels once, and replays them all from one native call."""

from typing import Any

import torch

from . import devices
from .library import kernels


def record(entry: str, first: torch.Tensor, *arguments: object, recorder: object, number: int) -> None:
    """What `devices.launch` is to a direct call: every recorded one passes through here."""
    kernels.record(recorder, number, getattr(kernels, entry), first, *arguments)


class Recording:
    """Calls of entry points on one device, in order. It serves one thread at a time.

    It holds its tensors' addresses and not the tensors: keep them alive and in place, or `replace` their calls before
    the next replay. Replays share their scratch memory, so two on different streams must not overlap.
    """

    def __init__(self, where: torch.device) -> None:
        self._where = devices.with_index(where)
        self._device = devices.open_device(self._where, "Recording")
        self._recorder = kernels.new_recorder(self._device.address)
        self._calls = 0
        self._stream: int | None = None  # torch's allocator knows that this one uses all of the scratch

    @property
    def launches(self) -> int:
        """The kernels that a replay starts."""
        return int(kernels.recorded_launches(self._recorder))

    def add(self, entry: str, first: torch.Tensor, *arguments: object) -> int:
        """Appends a call, given as to `devices.launch`, and returns its number. Builds its kernels and runs nothing."""
        self._record(self._calls, entry, first, arguments)
        self._calls += 1
        return self._calls - 1

    def replace(self, number: int, entry: str, first: torch.Tensor, *arguments: object) -> None:
        """Puts another call in the place of call `number`. A replay that is already queued runs the old one."""
        if not 0 <= number < self._calls:
            raise IndexError(f"Recording.replace: expected the number of one of {self._calls} calls, got {number}")
        self._record(number, entry, first, arguments)

    def replay(self, graph: bool = True) -> None:
        """Runs the calls on torch's current stream. With `graph`, cuda runs them as one; the others have no graphs."""
        devices.refuse_after_fork("replay")
        stream = self._device.stream()
        if stream != self._stream and self._where.type != "cpu":
            for scratch in set(kernels.recorded_scratch(self._recorder)):
                scratch.record_stream(torch.get_device_module(self._where).current_stream(self._where))
            self._stream = stream
        kernels.replay(self._recorder, stream, bool(graph))

    def _record(self, number: int, entry: str, first: torch.Tensor, arguments: tuple[object, ...]) -> None:
        devices.refuse_after_fork(entry)
        if first.device != self._where:
            raise ValueError(f"{entry}: expected tensors on the recording's {self._where}, got {first.device}")
        self._stream = None
        record(entry, first, *arguments, recorder=self._recorder, number=number)

    def __reduce__(self) -> Any:
        raise TypeError("a Recording holds addresses, and cannot be copied or pickled")
