"""An Arm library under QEMU, which looks to the backend like one that ctypes has loaded.

Its process borrows this one's pages as it touches them, at the same addresses. After each call, the bytes that it
changed are written back.
"""

import ctypes
import mmap
import os
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

COMPILER = "aarch64-linux-gnu-g++"
SERVER = Path(__file__).parents[1] / "cpu" / "qemu_server.cpp"
_PAGE, _MOST_BORROWED = 4096, 1 << 28


def require(*programs):
    if missing := [one for one in programs if not shutil.which(one)]:
        pytest.fail(
            f"testing the Arm kernels needs {' and '.join(missing)}; run scripts/install-arm-tools", pytrace=False
        )


class ArmLibrary:
    def __init__(self, path, processor):
        server = path.with_name("server")
        if not server.exists():
            subprocess.run([COMPILER, "-O1", SERVER, "-o", partial := f"{server}.{os.getpid()}"], check=True)
            Path(partial).rename(server)
        self._file, self._memory = os.memfd_create("pages"), os.open("/proc/self/mem", os.O_RDONLY)
        os.ftruncate(self._file, _MOST_BORROWED)
        self._shared = mmap.mmap(self._file, _MOST_BORROWED)
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, server, path, str(self._file)]
        # With an unlimited stack, Linux puts QEMU's own mappings far from where this process has its memory.
        command = ["sh", "-c", 'ulimit -s unlimited && exec "$@"', "sh", *qemu]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, bufsize=0, pass_fds=[self._file], **pipes)

    def close(self):
        with self._process:
            self._process.kill()
        os.close(self._file)
        os.close(self._memory)

    def __getattr__(self, name):
        function = vars(self)[name] = _Function(self.call(0, name.encode()))
        assert function.value, f"the library has no {name}"
        function.library = self
        return function

    def call(self, function, first, second=None, threads=(0,)):
        """The library's functions take a pointer, perhaps a number, and perhaps the threads."""
        pointer = ctypes.cast(first, ctypes.c_void_p).value
        self._process.stdin.write(struct.pack("4Q", function, pointer, second.value if second else 0, threads[-1]))
        borrowed = {}
        while True:
            reply = self._process.stdout.read(16)
            assert reply, f"QEMU ended with status {self._process.wait()}"
            wants_page, value = struct.unpack("2Q", reply)
            if not wants_page:
                break
            place = len(borrowed) * _PAGE
            # This raises an error if a kernel has strayed into memory that is not mapped.
            self._shared[place : place + _PAGE] = borrowed[value] = os.pread(self._memory, _PAGE, value)
            self._process.stdin.write(struct.pack("Q", place))
        for index, (address, before) in enumerate(borrowed.items()):
            if (after := self._shared[index * _PAGE : (index + 1) * _PAGE]) != before:
                own, new, old = (
                    np.frombuffer(one, np.uint8)
                    for one in ((ctypes.c_char * _PAGE).from_address(address), after, before)
                )
                np.copyto(own, new, where=new != old)
        return value


class _Function(ctypes.c_void_p):
    def __call__(self, *arguments):
        return self.library.call(self.value, *arguments)
