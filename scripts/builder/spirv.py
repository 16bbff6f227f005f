"""Reads and rewrites SPIR-V modules, as far as the build and audit need. Numbers are from the SPIR-V specification."""

import array
import enum
from dataclasses import dataclass


class Op(enum.IntEnum):
    EXTENSION = 10
    EXT_INST_IMPORT = 11
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_POINTER = 32
    CONSTANT = 43
    VARIABLE = 59
    LOAD = 61
    IN_BOUNDS_PTR_ACCESS_CHAIN = 70
    DECORATE = 71
    COMPOSITE_EXTRACT = 81
    BITCAST = 124


_BUILT_IN, _LINKAGE, _IMPORT = 11, 41, 1
_FLOAT64, _SUBGROUP_SIZE = 10, 35
_HEADER_WORDS, _BOUND = 5, 3

Instruction = tuple[int, list[int]]  # opcode, operands


@dataclass
class Module:
    header: list[int]
    instructions: list[Instruction]

    @classmethod
    def parse(cls, image: bytes) -> "Module":
        words = array.array("I", image).tolist()
        instructions, at = [], _HEADER_WORDS
        while at < len(words):
            length, opcode = divmod(words[at], 1 << 16)
            instructions.append((opcode, words[at + 1 : at + length]))
            at += max(1, length)
        return cls(words[:_HEADER_WORDS], instructions)

    def to_bytes(self) -> bytes:
        words = array.array("I", self.header)
        for opcode, operands in self.instructions:
            words.extend([len(operands) + 1 << 16 | opcode, *operands])
        return words.tobytes()

    def operands(self, opcode: Op) -> list[list[int]]:
        return [operands for found, operands in self.instructions if found == opcode]

    def built_ins(self) -> set[int]:
        return {target for target, kind, *_ in self.operands(Op.DECORATE) if kind == _BUILT_IN}

    def foreign_imports(self) -> list[str]:
        """What the module would need a device library for: all but built-in variables and OpenCL's functions."""
        built_ins = self.built_ins()
        names = [
            _text(rest[:-1])
            for target, kind, *rest in self.operands(Op.DECORATE)
            if kind == _LINKAGE and rest[-1] == _IMPORT and target not in built_ins
        ]
        return names + [
            name for _, *words in self.operands(Op.EXT_INST_IMPORT) if (name := _text(words)) != "OpenCL.std"
        ]

    def extensions(self) -> list[str]:
        return list(map(_text, self.operands(Op.EXTENSION)))

    def uses_fp64(self) -> bool:
        return [_FLOAT64] in self.operands(Op.CAPABILITY) or any(t[1] == 64 for t in self.operands(Op.TYPE_FLOAT))

    def set_sub_group(self, size: int) -> None:
        """As the SYCL launcher does."""
        (mode,) = (operands for operands in self.operands(Op.EXECUTION_MODE) if operands[1] == _SUBGROUP_SIZE)
        mode[2] = size

    def load_built_ins_whole(self) -> None:
        """Turns each load of one component of a built-in vector into a load of the vector and an extraction.

        The meaning is the same, but Intel's GPU compilers of 2022, as in Debian 12, read only the second form.
        """
        bits = {result: width for result, width, *_ in self.operands(Op.TYPE_INT)}
        vectors = {result for result, *_ in self.operands(Op.TYPE_VECTOR)}
        pointees = {result: pointee for result, _, pointee in self.operands(Op.TYPE_POINTER)}
        numbers = {result: low for _, result, low, *_ in self.operands(Op.CONSTANT)}
        built_ins = self.built_ins()
        types = {v: pointees[t] for t, v, *_ in self.operands(Op.VARIABLE) if v in built_ins and pointees[t] in vectors}
        places = {variable: (variable, 0) for variable in types}  # of a pointer: its variable, and its offset in bits

        rewritten: list[Instruction] = []
        for opcode, operands in self.instructions:
            is_access = opcode in (Op.BITCAST, Op.IN_BOUNDS_PTR_ACCESS_CHAIN, Op.LOAD) and operands[2] in places
            if not is_access or operands[0] in vectors:
                rewritten.append((opcode, operands))
                continue
            result_type, result, pointer = operands[:3]
            variable, offset = places[pointer]
            if opcode == Op.LOAD:
                whole = self.header[_BOUND]
                self.header[_BOUND] += 1
                rewritten.append((Op.LOAD, [types[variable], whole, variable]))
                rewritten.append((Op.COMPOSITE_EXTRACT, [result_type, result, whole, offset // bits[result_type]]))
            elif opcode == Op.BITCAST:
                places[result] = variable, offset
            else:
                places[result] = variable, offset + numbers[operands[-1]] * bits[pointees[result_type]]
        self.instructions = rewritten


def _text(words: list[int]) -> str:
    return array.array("I", words).tobytes().rstrip(b"\0").decode()
