"""Writes out Hopper's matrix instruction, which names each register of its accumulator."""

from onnx2cudnn._backends.kernels.codegen.mma import PTX_TYPES
from onnx2cudnn._ir.types import FLOAT8S, FLOAT32, DType


def registers_for(warpgroups: int) -> int:
    """The most that each thread can have, with so many warpgroups on a multiprocessor."""
    return min(512 // warpgroups // 8 * 8, 255)


def instruction(
    name: str, columns: int, kind: str, a_in_registers: bool = False, b_by_rows: bool = False
) -> str:
    """A static member `name(acc, a, b, adds)`. Unless it `adds`, it overwrites `acc`.

    `b` is a descriptor, and so is `a` by default. K is innermost in both, unless `b_by_rows`.
    """
    count = columns // 2
    acc = [f'"+f"(d[{i}])' for i in range(count)]
    a = [f'"r"(a[{i}])' for i in range(4)] if a_in_registers else ['"l"(a)']
    *slots, b, adds = (f"%{i}" for i in range(count + len(a) + 2))
    d, first = ",".join(slots[:count]), ",".join(slots[count:])
    operands = f"{{{first}}}, {b}, p, 1, 1" if a_in_registers else f"{first}, {b}, p, 1, 1, 0"
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, {adds}, 0; wgmma.mma_async.sync.aligned"
        f".m64n{columns}k16.f32.{kind}.{kind} {{{d}}}, {operands}, {b_by_rows:d}; }}"
    )
    parameter = "const u32 (&a)[4]" if a_in_registers else "u64 a"
    return (
        f"static void {name}(float (&d)[{count}], {parameter}, u64 b, int adds = 1) {{\n"
        f'  asm volatile("{text}" : {",".join(acc)} : {",".join(a)}, "l"(b), "r"(adds));\n}}\n'
    )


def other_width_instruction(name: str, columns: int, a: DType, b: DType) -> str:
    """As `instruction`, for terms of 8 bits or TF32. Integers accumulate in int32."""
    count, is_float, terms = columns // 2, a in (*FLOAT8S, FLOAT32), 32 // a.itemsize
    total, register, scales = ("f32", "f", ", 1, 1") if is_float else ("s32", "r", "")
    acc = ",".join(f'"+{register}"(d[{i}])' for i in range(count))
    slots = ",".join(f"%{i}" for i in range(count))
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k{terms}.{total}"
        f".{PTX_TYPES[a.name]}.{PTX_TYPES[b.name]}"
        f" {{{slots}}}, %{count}, %{count + 1}, 1{scales};"
    )
    return (
        f"static void {name}({'float' if is_float else 'int'} (&d)[{count}], u64 a, u64 b) {{\n"
        f'  asm volatile("{text}" : {acc} : "l"(a), "l"(b));\n}}\n'
    )
