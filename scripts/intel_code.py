"""Reads the assembly that Intel's GPU compiler dumps."""

import re
from collections import Counter
from dataclasses import dataclass

WIDE_BYTES = 16
# The rest is a row's own traffic: its index, its signs, its statistics, or half a pack of a table.
LEAST_WIDE_SHARE = 0.75

_ELEMENTS = r"d(\d+)(?:[uc]32h?)?(?:x(\d+))?"  # the bits of each, and how many
_MATRIX = r"\bdpas\.8x8\b"
_BARRIER = r"\bsync\.bar\b|\bfence\.ugm\b"


@dataclass(frozen=True)
class Code:
    """What the compiler made of a kernel."""

    simd: int
    instructions: int
    spilled: int  # bytes, as is `private`
    private: int
    loads: list[int]  # the bytes that a work-item moves in each, as in `stores`
    stores: list[int]
    loop_instructions: int  # one pass of the main loop; 0 where no loop has a wide load
    loop_loads: list[int]
    loop_barriers: int = 0  # and fences of global memory, in a pass of the main loop or of another that loads as much
    matrix_instructions: int = 0  # in a pass of the main loop
    local: int | None = None  # a work-group's bytes of local memory, unless the compiler is too old to say

    @classmethod
    def read(cls, assembly: str, virtual_assembly: str, simd: int, description: str | None = None) -> "Code":
        def figure(name: str) -> int:
            return max(map(int, re.findall(rf"^//\.{name} (\d+)", assembly, re.MULTILINE)), default=0)

        def accesses(kind: str) -> list[int]:
            # An access by one lane for the whole sub-group, (M1_NM, 1), fetches a uniform value.
            return _bytes_of(rf"lsc_{kind}\.ugm\S* \(M\d+, \d+\).*?:{_ELEMENTS}", virtual_assembly)

        # An array that is indexed at run time may go to global memory, which the compiler's own figure leaves out.
        stored = sum(_bytes_of(rf"store\.ugm\.{_ELEMENTS}\..*address space: private", assembly))
        instructions, spilled = figure("instCount"), figure("spill size")
        private = figure("private memory size") or stored
        local = None if description is None else max(map(int, re.findall(r"slm_size: +(\d+)", description)), default=0)
        return cls(
            simd, instructions, spilled, private, accesses("load"), accesses("store"), *_main_loop(assembly), local
        )

    def faults(self, is_wide: bool, by_main_loop: bool = False, high_bytes: int = 0) -> list[str]:
        """`high_bytes` hold the high bits of codes, of which a work-item has too few for a wide access."""
        found = [f"spills {self.spilled} bytes"] * bool(self.spilled)
        found += [f"takes {self.private} bytes of private memory"] * bool(self.private)
        moved = self.loop_loads if by_main_loop else self.loads + self.stores
        share = sum(width for width in moved if width >= WIDE_BYTES) / max(1, sum(moved) - high_bytes)
        if is_wide and share < LEAST_WIDE_SHARE:
            scope = "main loop's bytes" if by_main_loop else "bytes"
            found.append(f"only {share:.0%} of its {scope} move in wide accesses")
        if by_main_loop and self.loop_barriers:
            found.append(f"its main loop has {self.loop_barriers} barriers and global fences")
        return found

    def __str__(self) -> str:
        def widths(moved: list[int]) -> str:
            return " ".join(f"{count}x{width}B" for width, count in sorted(Counter(moved).items())) or "-"

        loop = f", main loop {self.loop_instructions} for {widths(self.loop_loads)}" * bool(self.loop_loads)
        barriers = f" with {self.loop_barriers} barriers" * bool(self.loop_barriers)
        return (
            f"SIMD{self.simd:<2} {self.instructions:5} instructions, spills {self.spilled}, private {self.private}, "
            f"local {'unknown' if self.local is None else self.local}, "
            f"loads {widths(self.loads)}, stores {widths(self.stores)}{loop}{barriers}"
            + f", {self.matrix_instructions} dpas"
            * bool(self.matrix_instructions)
        )


def _bytes_of(pattern: str, text: str) -> list[int]:
    return [int(bits) // 8 * int(count or 1) for bits, count in re.findall(pattern, text)]


def _main_loop(assembly: str) -> tuple[int, list[int], int, int]:
    """The instructions, loads, barriers and dpas of the innermost loop with most wide loads.

    Both sides of a branch count. Of loops with the matrix instruction it is the shortest.
    """
    lines: list[str] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}  # of each loop, by its start
    for line in assembly.splitlines():
        words = line.partition("//")[0].split()
        if len(words) == 1 and words[0].endswith(":"):
            labels[words[0][:-1]] = len(lines)
        elif words:
            lines.append(line)
            ends |= {labels[word]: len(lines) for word in words if word in labels}  # only earlier labels are known

    pattern = rf"load\.ugm\.{_ELEMENTS}\.a64"  # a uniform value's has a `t` before the last dot
    loads = {start: _bytes_of(pattern, "\n".join(lines[start:end])) for start, end in ends.items()}
    wide = {start: sum(width // WIDE_BYTES for width in moved) for start, moved in loads.items()}

    def innermost(loops: list[int]) -> list[int]:
        return [start for start in loops if not any(start < other < ends[start] for other in loops)]

    lengths = {start: ends[start] - start for start in innermost([start for start in ends if wide[start]])}
    products = {start: len(re.findall(_MATRIX, "\n".join(lines[start : ends[start]]))) for start in lengths}
    on_units = list(filter(products.__getitem__, lengths))
    long = [start for start, length in lengths.items() if 4 * length >= max(lengths.values())]  # unlike an adapter's
    main = min(on_units, key=lengths.__getitem__) if on_units else max(long, key=wide.__getitem__, default=None)
    if main is None:
        return 0, [], 0, 0
    # Attention has a loop over the keys and another over the values.
    peers = innermost([start for start in ends if sum(loads[start]) >= wide[main] * WIDE_BYTES])
    barriers = (sum(bool(re.search(_BARRIER, line)) for line in lines[start : ends[start]]) for start in [main, *peers])
    return ends[main] - main, loads[main], max(barriers), products[main]
