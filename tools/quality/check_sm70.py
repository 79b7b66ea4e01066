#!/usr/bin/env python3
"""Checks that each kernel's sm_70 code suits a Volta card, with no card at hand.

A kernel may use no local memory, nor tensor cores unless its name has _mma or TensorMath, and an SM must hold
the blocks that its __launch_bounds__ declares (one, if it gives only the threads). Dynamic shared memory does
not show in the code: a kernel that uses it guards its own budget with a static_assert.
"""

import argparse
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from math import prod
from pathlib import Path

SM_REGISTERS, SM_SHARED_BYTES, SM_WARPS, SM_BLOCKS = 65536, 96 << 10, 64, 32
WARP, SCHEDULERS = 32, 4
REGISTER_GRAIN, SHARED_GRAIN = 256, 256  # allocations are rounded up to these: a warp's, and a block's

USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)")
ENTRY = re.compile(r"\.entry (\w+)\s*\([^)]*\)([^{]*)\{")
TENSOR_INSTRUCTION = re.compile(r"\b[A-Z]MMA\b")


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    local_bytes: int
    shared_bytes: int
    threads: int | None  # None without __launch_bounds__
    blocks: int
    uses_tensor_cores: bool


def round_up(count: int, grain: int) -> int:
    return -(-count // grain) * grain


def resident_blocks(kernel: Kernel, threads: int) -> dict[str, int]:
    """How many blocks each resource of an SM allows."""
    warps = round_up(threads, WARP) // WARP
    warp_registers = round_up(max(kernel.registers, 1) * WARP, REGISTER_GRAIN)
    return {
        # Each scheduler has its own quarter of the registers, and holds whole warps.
        f"{kernel.registers} registers": SM_REGISTERS // SCHEDULERS // warp_registers * SCHEDULERS // warps,
        f"{kernel.shared_bytes} bytes of shared memory": SM_SHARED_BYTES
        // round_up(max(kernel.shared_bytes, 1), SHARED_GRAIN),
        f"{threads} threads": min(SM_WARPS // warps, SM_BLOCKS),
    }


def find_faults(kernel: Kernel) -> list[str]:
    faults = []
    if kernel.local_bytes:
        faults.append(f"uses {kernel.local_bytes} bytes of local memory")
    if kernel.uses_tensor_cores and not re.search("_mma|TensorMath", kernel.name):
        faults.append("uses tensor cores")
    if kernel.threads is None:
        return [*faults, "declares no __launch_bounds__"]
    return faults + [
        f"is tuned for {kernel.blocks} blocks an SM, but {resource} allow {blocks}"
        for resource, blocks in resident_blocks(kernel, kernel.threads).items()
        if blocks < kernel.blocks
    ]


def read_kernels(nvcc: Path, binary: Path) -> list[Kernel]:
    def dump(what: str) -> str:
        command = [str(nvcc.with_name("cuobjdump")), "--gpu-architecture", "sm_70", what, str(binary)]
        # cuobjdump looks for nvdisasm on the PATH.
        result = subprocess.run(
            command, env={"PATH": str(nvcc.parent)}, capture_output=True, text=True, check=False
        )
        if result.returncode:
            sys.exit(f"cuobjdump {what} failed: {result.stderr.strip()}")
        return result.stdout

    directives = dict(ENTRY.findall(dump("--dump-ptx")))
    listings = dict(part.split("\n", 1) for part in dump("--dump-sass").split("Function : ")[1:])
    kernels = []
    for name, registers, stack, shared, local in USAGE.findall(dump("--dump-resource-usage")):
        if name not in directives:
            sys.exit(f"{binary} has no compute_70 PTX for {name}")
        sides = re.search(r"\.maxntid ([\d, ]+)", directives[name])
        blocks = re.search(r"\.minnctapersm (\d+)", directives[name])
        kernels.append(
            Kernel(
                name=name,
                registers=int(registers),
                local_bytes=int(stack) + int(local),
                shared_bytes=int(shared),
                threads=prod(int(side) for side in sides[1].split(",")) if sides else None,
                blocks=int(blocks[1]) if blocks else 1,
                uses_tensor_cores=bool(TENSOR_INSTRUCTION.search(listings[name])),
            )
        )
    if missing := directives.keys() - {kernel.name for kernel in kernels}:
        sys.exit(f"{binary} has no sm_70 code for {min(missing)}")
    if not kernels:
        sys.exit(f"{binary} has no sm_70 code")
    return kernels


def readable(name: str) -> str:
    if not shutil.which("c++filt"):
        return name
    plain = subprocess.run(["c++filt", "--no-params", name], capture_output=True, text=True, check=True)
    return plain.stdout.strip().replace("(anonymous namespace)::", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvcc", type=Path, help="cuobjdump and nvdisasm must be beside it")
    parser.add_argument("binary", type=Path, help="an executable, library or object with CUDA code")
    args = parser.parse_args()
    kernels = read_kernels(args.nvcc, args.binary)
    faults = sorted(f"{readable(kernel.name)} {fault}" for kernel in kernels for fault in find_faults(kernel))
    print(*faults, f"{len(kernels)} kernels, {len(faults)} faults", sep="\n")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
