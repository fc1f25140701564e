"""Has the C kernels built for another platform, and each launch run there.

The runtime prepares a launch as ever. All that it points to is then copied to
`runner.c`, which runs under an emulator, and copied back.
"""

import ctypes
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from optgen.kernel_text import c_file
from optgen.optim._runtime.native_c import building, kernels
from optgen.optim._runtime.native_c.interface import (
    CFormat,
    CLaunch,
    COperand,
    CRounding,
)

THREADS = 3
FENCE = b"\xa5" * 24
WIDTHS = {CFormat.FLOAT64: 8, CFormat.FLOAT32: 4, CFormat.INT8: 1}


class Platform(NamedTuple):
    compiler: str
    emulator: tuple[str, ...]
    windows: bool = False


PLATFORMS = {
    "arm": Platform(
        "aarch64-linux-gnu-gcc", ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu")
    ),
    "mingw": Platform("x86_64-w64-mingw32-gcc", ("wine",), windows=True),
}


class Image:
    """Memory from all over this process, laid end to end for an arena at `base`."""

    def __init__(self, base):
        self.base, self.content = base, bytearray(ctypes.sizeof(CLaunch))
        self._borrowed = []

    def add(self, content):
        self.content += bytes(-len(self.content) % 8)
        address = self.base + len(self.content)
        self.content += bytes(content) + FENCE
        return address

    def borrow(self, address, size):
        place = self.add(ctypes.string_at(address, size) if size else b"")
        self._borrowed.append((address, place - self.base, size))
        return place

    def borrow_each(self, table, sizes):
        addresses = (ctypes.c_int64 * len(sizes)).from_address(table)
        places = map(self.borrow, addresses, sizes)
        return self.add((ctypes.c_int64 * len(sizes))(*places))

    def give_back(self, content):
        for address, start, size in self._borrowed:
            assert content[start + size :][: len(FENCE)] == FENCE, "an overrun"
            if content[start : start + size] != self.content[start : start + size]:
                ctypes.memmove(address, bytes(content[start : start + size]), size)


def image_of(original, base):
    image, launch = Image(base), CLaunch.from_buffer_copy(original)
    count, table = launch.tensors, COperand * launch.operands
    sizes = list((ctypes.c_int64 * count).from_address(launch.sizes))
    operands = table.from_buffer_copy(table.from_address(launch.operand))
    for x in operands:
        if x.data:
            places = [size // x.reduced if x.reduced else 1 for size in sizes]
            width = WIDTHS.get(x.format, 2)
            x.data = image.borrow_each(x.data, [width * n for n in places])
        if x.extra and x.rounding in (CRounding.KAHAN, CRounding.MASTER):
            x.extra = image.borrow_each(x.extra, [2 * n for n in sizes])
        elif x.extra:  # A scale for each block of codes.
            x.extra = image.borrow_each(x.extra, [-(-n // 256) * 4 for n in sizes])
    scalars = launch.scalar_stride * (count - 1) + launch.scalars
    launch.scalar_table = image.borrow(launch.scalar_table, 8 * scalars)
    launch.keys = launch.keys and image.borrow(launch.keys, 8 * count)
    launch.sizes = image.borrow(launch.sizes, 8 * count)
    launch.operand, launch.threads = image.add(operands), THREADS
    image.content[: ctypes.sizeof(launch)] = bytes(launch)
    return image


class Machine:
    """A platform's compiler, and its runner."""

    def __init__(self, platform, folder):
        self.platform, self.folder = platform, folder
        self.launches = self.threads_started = 0
        self._built, self._entries, self._process = {}, {}, None

    def build(self, macros, source):
        """With the runtime's own flags for that platform."""
        if (key := (macros, source)) not in self._built:
            with (
                mock.patch.dict(os.environ, CC=self.platform.compiler),
                mock.patch.object(building, "_on_windows", lambda: self.platform.windows),
            ):  # fmt: skip
                command = *building.compiler_command(), "-Werror", *macros
                path = self.folder / f"{len(self._built)}.so"
                building._publish(building._compile(command, source), path)
            self._built[key] = path
        return self._built[key]

    @contextmanager
    def in_use(self):
        with mock.patch.object(kernels, "load_library", self._load_library):
            yield

    def _load_library(self, command, source):
        """This machine's build gives the entry points addresses to be known by."""
        library = ctypes.CDLL(building.load_library(command, source)._name)
        path = self.build(tuple(x for x in command if x.startswith("-D")), source)
        for name in re.findall(r"void (stage_\w+)\(", source):
            address = ctypes.cast(library[name], ctypes.c_void_p).value
            self._entries[address] = path, name
        if hasattr(library, "run"):
            library.run = lambda reference: self._run(path, reference._obj)
        return library

    def _start(self):
        (self.folder / "interface.h").write_text(c_file("interface.h", set()))
        runner, source = self.folder / "runner.exe", Path(__file__).parent / "runner.c"
        linking = "-static" if self.platform.windows else "-ldl"
        command = [self.platform.compiler, "-I", self.folder, source, "-o", runner]
        subprocess.run([*command, "-pthread", linking], check=True)
        self._process = subprocess.Popen(
            [*self.platform.emulator, runner],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"WINEPREFIX": f"{self.folder}/wine", "WINEDEBUG": "-all"},
        )
        self._base = self._read_number()

    def _read_number(self):
        word = self._process.stdout.read(8)
        assert word, f"the runner ended with status {self.stop()}"
        return int.from_bytes(word, "little")

    def _run(self, driver, launch):
        if not self._process:
            self._start()
        image, (stages, entry) = (
            image_of(launch, self._base),
            self._entries[launch.stage],
        )
        size = len(image.content)
        self._process.stdin.write(f"{driver}\n{stages}\n{entry}\n".encode())
        self._process.stdin.write(size.to_bytes(8, "little") + image.content)
        self._process.stdin.flush()
        self.threads_started = self._read_number()
        image.give_back(memoryview(self._process.stdout.read(size)))
        self.launches += 1
        return 0

    def stop(self):
        if process := self._process:
            self._process = None
            process.communicate()
            return process.returncode
