"""Runs the PTX that fcnkit ships on the CPU, translated instruction by instruction to C.

So the tests hold the compiled kernels, and the arguments that they are launched with, to their
references. Threads run one after another, which is right for kernels that share no memory.
"""

import ctypes
import re
from functools import cache

from checks.simulated_gpu.stubs import load_c

_PRELUDE = """
#include <math.h>
#include <stdint.h>
#include <string.h>
typedef float f32; typedef uint8_t u8; typedef _Bool pred;
typedef uint16_t u16, b16; typedef uint32_t u32, b32; typedef uint64_t u64, b64;
typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef struct { u32 x, y, z; } Place;
#define INSIDE(a, k) ((a) >= bounds[k] && (a) < bounds[k + 1])
#define AT(type, a) if (!INSIDE(a, 0) && !INSIDE(a, 2)) return 1; type* at = (type*)(a)
#define KERNEL(name) int name(void** parameters, u32* shape, u64* bounds) { \\
  Place ntid = {shape[3], shape[4], 1}, ctaid, tid = {0}; \\
  for (ctaid.z = 0; ctaid.z < shape[2]; ctaid.z++) \\
  for (ctaid.y = 0; ctaid.y < shape[1]; ctaid.y++) \\
  for (ctaid.x = 0; ctaid.x < shape[0]; ctaid.x++) \\
  for (tid.y = 0; tid.y < ntid.y; tid.y++) \\
  for (tid.x = 0; tid.x < ntid.x; tid.x++) \\
    if (name##_thread(parameters, bounds, ctaid, ntid, tid)) return 1; \\
  return 0; }
"""
_FORMULAS = {
    "abs": "fabsf({0})", "add": "{0} + {1}", "and": "{0} & {1}", "cvt": "{0}", "cvta": "{0}",
    "div": "{0} / {1}", "fma": "fmaf({0}, {1}, {2})", "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}", "mov": "{0}", "mul": "{0} * {1}", "not": "~{0}",
    "or": "{0} | {1}", "rcp": "1 / {0}", "selp": "{2} ? {0} : {1}", "shl": "{0} << {1}",
    "shr": "{0} >> {1}", "sub": "{0} - {1}", "xor": "{0} ^ {1}",
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_PLAIN = {"rn", "rzi", "lo", "to", "global", "uni", "param", "wide"}  # as C does anyway


def _operand(text, kind):
    if text.startswith("0f"):
        return f"((union {{ u32 bits; f32 value; }}){{0x{text[2:]}}}).value"
    return f"({kind})({text})"


def _statement(instruction):
    if instruction.endswith(":"):
        return f"{instruction};"
    if instruction.startswith("@"):
        condition, rest = instruction[1:].split(None, 1)
        return f"if ({condition}) {{ {_statement(rest)} }}"
    opcode, *operands = re.split(r"[\s,]+", instruction.rstrip(";"))
    operation, *suffixes = opcode.split(".")
    kinds = [each for each in suffixes if each not in _PLAIN and each not in _COMPARISONS]
    if operation == "ret":
        return "return 0;"
    if operation == "bra":
        return f"goto {operands[0]};"
    if opcode.startswith("ld.param"):
        place = operands[1].strip("[]").rpartition("_")[2]
        return f"{operands[0]} = *({kinds[0]}*)parameters[{place}];"
    if operation == "ld":
        return f"{{ AT({kinds[0]}, {operands[1].strip('[]')}); {operands[0]} = *at; }}"
    if operation == "st":
        return f"{{ AT({kinds[0]}, {operands[0].strip('[]')}); *at = {operands[1]}; }}"
    target, *values = operands[0], *(_operand(each, kinds[-1]) for each in operands[1:])
    if operation == "setp":
        return f"{target} = {values[0]} {_COMPARISONS[suffixes[0]]} {values[1]};"
    if "wide" in suffixes:
        return f"{target} = (s64){values[0]} * {values[1]};"
    return f"{target} = ({kinds[0]})({_FORMULAS[operation].format(*values)});"


@cache
def load_module(ptx):
    """By name, each kernel's function and the size of each of its parameters.

    A function takes the parameters' addresses, the grid and block, and two ranges of memory. It
    returns 1 if a thread reaches outside them.
    """
    source, sizes = _PRELUDE, {}
    for name, parameters, body in re.findall(r"(?s)\.entry (\w+)\((.*?)\)\s*\{(.*?)\n\}", ptx):
        sizes[name] = [int(bits) // 8 for bits in re.findall(r"\.param \.u(\d+)", parameters)]
        source += f"static int {name}_thread(void** parameters, u64* bounds, Place _ctaid, "
        source += "Place _ntid, Place _tid) {\n"
        for line in body.replace("%", "_").replace("$", "").strip().splitlines():
            if registers := re.match(r"\s*\.reg \.(\w+)\s+(\w+)<(\d+)>", line):
                kind, prefix, count = registers.groups()
                source += f"{kind} {', '.join(f'{prefix}{n}' for n in range(int(count)))};\n"
            elif not line.strip().startswith(".pragma"):
                source += _statement(line.strip()) + "\n"
        source += f"}}\nKERNEL({name})\n"
    library = load_c(source, "-O1", "-fwrapv", "-ffp-contract=off", "-lm")
    for name in sizes:
        library[name].argtypes = [ctypes.c_void_p] * 3
    return {name: (library[name], each) for name, each in sizes.items()}
