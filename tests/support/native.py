"""Running the CPU backend's kernels one at a time, on any instruction set, real or emulated."""

import atexit
import hashlib
import importlib
import inspect
import os
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from fuseplane.backend import TOKENS, Parameter, Site, TensorSpec
from fuseplane.compiler.selection import choose
from fuseplane.plugins import Plugins
from fuseplane.worker.harness.compare import ROUNDING, Tolerance, assert_close
from fuseplane.worker.harness.steps import guarded
from fuseplane_cpu import build, library, runtime
from support import qemu

SHIM = Path(__file__).parents[1] / "cpu" / "intrinsics.h"
_ROUNDING_STEP = ROUNDING | {torch.float32: 2**-17}
_TOLERANCE = Tolerance(relative=2, absolute=3, mean=0.5, values_for_mean=1)
# Tensor arguments that are not activations.
_PARAMETERS = {"weight", "norm_weight", "cos_sin", "sinks", "bias", "scale", "query_weight", "key_weight"}
_shared_plugins = cache(Plugins)  # finding them takes longer than most tests
# The oldest processor of QEMU's that has the set, so that any newer instruction is caught.
_ARM_PROCESSORS = {"neon_dotprod": "neoverse-n1", "neon_bf16": "max"}
_servers = {}


def compiled(isa, builds, *flags):
    """A library of the set, with these flags in place of its own. `builds` is pytest's cache."""
    inputs = b"".join(path.read_bytes() for path in (SHIM, qemu.SERVER, Path(build.__file__)))
    digest = hashlib.sha256(f"{build.source_digest()}{build.compiler()}{flags}".encode() + inputs)
    target = builds.mkdir(f"emulated-{digest.hexdigest()[:16]}") / build.library_name(isa)
    if not target.exists():
        # As one translation unit, which reads the headers once and so takes half the time.
        first, *rest = map(str, sorted(build.SOURCES.glob("*.cpp")))
        partial = target.with_suffix(f".{os.getpid()}")
        build.compile_library(isa, partial, [*flags, *(f"-include{one}" for one in rest), first])
        partial.rename(target)
    return target


def _on_qemu(isa, builds):
    if isa in _servers:
        return _servers[isa]
    qemu.require(qemu.COMPILER, "qemu-aarch64")
    with patch.dict(os.environ, CXX=qemu.COMPILER):
        target = compiled(isa, builds, *build.ISA_FLAGS[isa], "-Og")
    _servers[isa] = qemu.ArmLibrary(target, _ARM_PROCESSORS[isa])
    atexit.register(_servers[isa].close)
    return _servers[isa]


@contextmanager
def emulating(isa, builds):
    """Inside, the backend takes `isa` to run here. It loads an x86 set's build on the shim, or an Arm set's in QEMU."""
    probe = importlib.import_module("fuseplane_cpu.probe")
    with ExitStack() as patches:
        patches.enter_context(patch.object(probe, "runnable_isas", lambda: [isa]))
        if isa in build.ARM_FLAGS:
            for module in (probe, runtime):
                patches.enter_context(patch.object(module, "open_library", return_value=_on_qemu(isa, builds)))
        else:
            target = compiled(isa, builds, f'-DINTRINSICS_HEADER="{SHIM}"', "-Wno-psabi", "-Og")
            patches.enter_context(patch.object(library, "FOLDER", target.parent))
        yield


class Kernels:
    """The backend's kernels for one instruction set, found through its hooks."""

    def __init__(self, isa, num_threads=None, **options):
        self._plugins = _shared_plugins()
        self.device = self._plugins.choose_device(
            "cpu", {"cpu": {"isa": isa, "num_threads": num_threads, "fixed_point": True, **options}}
        )
        assert self.device.architecture == isa
        self.runtime = self._plugins.first("fuseplane_runtime", self.device)
        self._packed = {}
        self._attention_backend = "reference"

    def linear_kernel(self, name):
        return next(one for one in self._plugins.collect("fuseplane_linear_kernels", self.device) if one.name == name)

    def pack(self, spec, parts, name=None):
        kernel = self.linear_kernel(name) if name else self._best("fuseplane_linear_kernels", spec)
        assert kernel.declines(spec) is None
        packed = kernel.pack(spec, parts, self.runtime)
        self._packed[packed] = (spec, kernel.name)
        return packed

    def cache(self, spec):
        backend = self._best("fuseplane_attention_backends", spec)
        self._attention_backend = backend.name
        return backend.load(spec, self.runtime)

    def run(self, op, **given):
        """Call `op` on its native kernel, which must accept the site."""
        bound = inspect.signature(op.reference).bind(**given)
        bound.apply_defaults()
        args = dict(bound.arguments)
        described = {name: self._describe(name, arg) for name, arg in args.items()}
        specs = op.shape(**described)
        site = Site(
            op=op.name,
            args=described,
            outputs=specs if isinstance(specs, tuple) else (specs,),
            layer=None,
            device=self.device,
            attention_backend=self._attention_backend,
            linear_kernel=next((name for spec, name in self._packed.values() if spec in described.values()), None),
        )
        results = self._best("fuseplane_kernels", site, op=op.name).load(site, self.runtime)(**args)
        return results[0] if isinstance(results, tuple) and len(results) == 1 else results

    def _describe(self, name, arg):
        if not isinstance(arg, torch.Tensor):
            return next((spec for packed, (spec, _) in self._packed.items() if packed is arg), arg)
        if name in _PARAMETERS:
            return Parameter(name, tuple(arg.shape), arg.dtype)
        return TensorSpec("logit_rows" if name == "rows" else TOKENS, tuple(arg.shape[1:]), arg.dtype)

    def _best(self, hook, subject, op=None):
        candidates = [one for one in self._plugins.collect(hook, self.device) if getattr(one, "op", None) == op]
        candidates = [one for one in candidates if not getattr(subject, "is_sparse", False) or one.serves_sparse]
        choice = choose(candidates, lambda one: one.declines(subject), fallback=None)
        assert choice.chosen, f"every native kernel declines: {choice.passed_over}"
        return choice.chosen


def activations(rows, width, dtype, scale=1.0):
    """Random rows with NaN on both sides, so that a kernel which reads past one, or ignores the stride, is caught."""
    return guarded((torch.randn(rows, width) * scale).to(dtype), torch.get_default_device(), margin=3)


def assert_rounding_apart(actual, expected, dtype=None, step=None, tolerance=_TOLERANCE):
    """The kit's comparison, with narrower limits, at the size of all the values, and with no NaN allowed."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.numel():
        ours, theirs = (one.float().reshape(1, -1) for one in (actual, expected))
        assert not theirs.isnan().any()
        assert_close("the result", ours, theirs, step or _ROUNDING_STEP[dtype or expected.dtype], tolerance)
