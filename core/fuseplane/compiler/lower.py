"""Handing what stays plain PyTorch to Inductor: each run of such calls is a piece, and equal pieces compile once."""

import inspect
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from fuseplane import ops
from fuseplane.backend import Call, Device, Program, Runtime, Slot, row_counts
from fuseplane.compiler import inductor
from fuseplane.compiler.cache import CompileCache
from fuseplane.compiler.plan import Plan
from fuseplane.compiler.selection import INDUCTOR, Selector
from fuseplane.config import CompilationMode
from fuseplane.config.levels import MODE
from fuseplane.errors import SettingsError, brief
from fuseplane.graph import op_nodes
from fuseplane.log import logger
from fuseplane.version import __version__

_KEYED_SETTINGS = ("optimization_level", "compilation_config.", "kernel_config.", "disabled_kernels")
_PATH_SETTINGS = ("debug_dump_path", "cache_dir")
_TRIAL_ROWS = row_counts(2, 2, 1)
Compiled = Callable[[list[Tensor]], Sequence[Tensor]]


class Piece:
    """Calls as one function of tensors: the activations that come from outside, then the weights.

    Its inputs must be contiguous. So in place of a view it takes the whole, and makes the view again itself.
    """

    def __init__(self, calls: Sequence[Call], views: Mapping[Slot, Call]) -> None:
        self.calls = calls
        self.name = "+".join(call.site.op for call in calls)
        self._steps = [*{view.outputs: view for view in _views_read(calls, views)}.values(), *calls]
        inner = {slot for call in self._steps for slot in call.outputs}
        read = (slot for call in self._steps for slot in call.inputs.values())
        self.inputs = list(dict.fromkeys(slot for slot in read if slot not in inner))
        made = [slot for call in calls for slot in call.outputs]
        released = [slot for call in calls for slot in call.releases]
        self.outputs = [slot for slot in made if slot not in released]
        self.releases = tuple(slot for slot in released if slot not in made)
        self.weights = [arg for call in self._steps for arg in call.constants.values() if isinstance(arg, Tensor)]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values, weights = dict(zip(self.inputs, tensors, strict=False)), iter(tensors[len(self.inputs) :])
        for call in self._steps:
            constants = {
                name: next(weights) if isinstance(arg, Tensor) else arg for name, arg in call.constants.items()
            }
            values.update(zip(call.outputs, replace(call, constants=constants)(values), strict=True))
        return tuple(values[slot] for slot in self.outputs)

    @cached_property
    def structure(self) -> str:
        """All that its compiled form depends on: no weight's value, and no layer's number."""
        slots = [*self.inputs, *(slot for call in self._steps for slot in call.outputs)]
        calls = [
            (
                call.site.op,
                {name: slots.index(slot) for name, slot in call.inputs.items()},
                {
                    name: (arg.shape, arg.dtype) if isinstance(arg, Tensor) else arg
                    for name, arg in call.constants.items()
                },
            )
            for call in self._steps
        ]
        return repr([[slot.spec for slot in slots], calls, [slots.index(slot) for slot in self.outputs]])


def _views_read(calls: Sequence[Call], views: Mapping[Slot, Call]) -> Iterator[Call]:
    """Each after those that it reads itself."""
    for view in (views[slot] for call in calls for slot in call.inputs.values() if slot in views):
        yield from _views_read([view], views)
        yield view


@dataclass
class LoweringReport:
    num_compiled: int = 0  # distinct pieces, compiled during this start
    num_loaded: int = 0  # distinct pieces, found in the cache
    failures: dict[str, str] = field(default_factory=dict)  # why a planned piece is not compiled, by its ops


class Lowering:
    """One engine's compiled pieces. All are ready when `lower` returns, so no request waits for one."""

    def __init__(self, plan: Plan) -> None:
        self.report = LoweringReport()
        self._plan, self._plugins = plan, plan.target.plugins
        self._cache = CompileCache(plan.settings.compilation_config.cache_dir)
        self._compiled: dict[tuple[str, inductor.Sizing], Compiled | None] = {}  # by structure and sizing
        self._general_failure: str | None = None  # after which no other piece is tried

    def lower(self, program: Program) -> Program:
        if not self._plan.target.compiles:
            return program
        splits_first = not self._plan.settings.compilation_config.use_inductor_graph_partition

        def kind(call: Call) -> tuple[bool, bool]:
            return call.kernel == INDUCTOR, splits_first and call.is_split

        views = {slot: call for call in program.calls if call.is_view for slot in call.outputs}
        runs = [
            Piece(list(run), views) if is_plain else list(run) for (is_plain, _), run in groupby(program.calls, kind)
        ]
        uses, longest = Counter(run.structure for run in runs if isinstance(run, Piece)), self._plan.cache.max_tokens
        most_rows = longest * program.step.num_replicas
        sizings = inductor.sizings(self._plan.selector.device, program.tokens or (1, longest), most_rows)
        calls: list[Call] = []
        for run in runs:
            if isinstance(run, Piece):  # one that a step runs only once is not worth a second compilation
                calls += self._lowered(run, sizings if uses[run.structure] > 1 else sizings[:1], program.cache.runtime)
            else:
                calls += run
        return replace(program, calls=tuple(calls))

    def _lowered(self, piece: Piece, sizings: Sequence[inductor.Sizing], runtime: Runtime) -> list[Call]:
        calls, forms = piece.calls, list[Compiled]()
        for sizing in sizings:
            if (piece.structure, sizing) not in self._compiled:
                self._compiled[piece.structure, sizing] = self._load(piece, sizing)
            if (form := self._compiled[piece.structure, sizing]) is None:
                return [self._on_kernel(call, runtime) for call in calls]
            forms.append(form)

        def run(**inputs: Tensor) -> tuple[Tensor, ...]:
            tensors = [tensor.contiguous() for tensor in (*inputs.values(), *piece.weights)]
            counts = [len(tensor) for tensor in inputs.values()]
            compiled = forms[-1] if max(counts) > inductor.SHORT_STEP else forms[0]
            return tuple(compiled(tensors)) if all(counts) else piece(*tensors)  # Inductor assumes some rows

        inputs: dict[str, Slot] = {f"x{index}": slot for index, slot in enumerate(piece.inputs)}
        site = replace(
            calls[-1].site,
            op=piece.name,
            args={name: slot.spec for name, slot in inputs.items()},
            outputs=tuple(slot.spec for slot in piece.outputs),
        )
        is_split = any(call.is_split for call in calls)
        return [Call(site, INDUCTOR, run, inputs, {}, tuple(piece.outputs), False, piece.releases, is_split)]

    def _on_kernel(self, call: Call, runtime: Runtime) -> Call:
        kernel = self._selector_without_compiler.kernel(call.site, self._ops[call.site.op]).chosen
        return replace(call, kernel=kernel.name, run=kernel.load(call.site, runtime))

    @cached_property
    def _ops(self) -> dict[str, ops.Op]:
        return {op.name: op for part in self._plan.ranges for _, op in op_nodes(part.graph)}

    @cached_property
    def _selector_without_compiler(self) -> Selector:
        """`none` in `custom_ops` only made room for Inductor. An op that is turned off by name stays off."""
        plan, config = self._plan, self._plan.settings.compilation_config
        entries = ["all" if entry == "none" else entry for entry in config.custom_ops or ()]
        config = config.model_copy(update={"mode": CompilationMode.NONE, "custom_ops": entries})
        settings = plan.settings.model_copy(update={"compilation_config": config})
        return Selector(self._plugins, plan.selector.device, plan.cache, settings)

    def _load(self, piece: Piece, sizing: inductor.Sizing) -> Compiled | None:
        key = sha256(json.dumps([piece.structure, sizing, *self._context(piece)], default=str).encode()).hexdigest()
        if (package := self._cache.read(key)) is not None:
            try:
                compiled = self._open_and_try(package, piece)
                self.report.num_loaded += 1
                return compiled
            except RuntimeError as error:
                logger.warning("a piece in the compile cache does not load (%s), so it is rebuilt", brief(error))
        if self._general_failure:
            self.report.failures[piece.name] = self._general_failure
            return None
        try:
            return self._compile(piece, sizing, key)
        except inductor.CompileError as error:
            self._fail(piece, str(error), error.is_general)
            return None

    def _open_and_try(self, package: bytes, piece: Piece) -> Compiled:
        """A package loads its device code only when it first runs."""
        device = self._plan.selector.device
        compiled, specs = _open(package, device), (slot.spec for slot in piece.inputs)
        inputs = [torch.zeros(spec.shape(_TRIAL_ROWS), dtype=spec.dtype, device=device.torch_device) for spec in specs]
        compiled([*inputs, *(weight.contiguous() for weight in piece.weights)])
        return compiled

    def _context(self, piece: Piece) -> Iterator[Any]:
        """What else decides the code: the settings, the machine, and the version and source of all that had a say."""
        device, compiler = self._plan.selector.device, self._plan.selector.compiler
        yield {
            name: origin.value
            for name, origin in sorted(self._plan.origins.items())
            if name.startswith(_KEYED_SETTINGS) and not name.endswith(_PATH_SETTINGS)
        }
        yield device.platform, device.name, device.architecture, torch.backends.cpu.get_cpu_capability()
        yield compiler and sorted(compiler.options.items())
        yield __version__, torch.__version__, self._plugins.fingerprint()
        files = {*Path(ops.__file__).parent.glob("*.py"), *(Path(inspect.getfile(call.run)) for call in piece.calls)}
        yield [sha256(file.read_bytes()).hexdigest() for file in sorted(files) if file.is_file()]

    def _compile(self, piece: Piece, sizing: inductor.Sizing, key: str) -> Compiled:
        selector, begin = self._plan.selector, time.perf_counter()
        assert selector.compiler is not None
        specs = [slot.spec for slot in piece.inputs]
        package = inductor.compile_package(piece, specs, piece.weights, selector.device, selector.compiler, sizing)
        logger.info("compiled %s in %.1f s", piece.name, time.perf_counter() - begin)
        try:
            compiled = self._open_and_try(package, piece)
        except RuntimeError as error:
            raise inductor.CompileError(f"what Inductor built does not run ({brief(error)})", is_general=True) from None
        self._cache.write(key, package)
        self.report.num_compiled += 1
        return compiled

    def _fail(self, piece: Piece, reason: str, is_general: bool) -> None:
        if self._plan.origins[MODE].origin == "user":
            raise SettingsError(
                f"mode=VLLM_COMPILE cannot be honoured, for {reason}; mode=NONE compiles nothing"
            ) from None
        subject = "the plain ops are" if is_general else f"{piece.name} is"
        logger.warning("%s not compiled, so the backend's kernels run instead: %s", subject, reason)
        self.report.failures[piece.name] = reason
        self._general_failure = reason if is_general else None


def _open(package: bytes, device: Device) -> Compiled:
    """Loading a package needs neither Inductor nor a compiler."""
    with TemporaryDirectory(prefix="fuseplane-") as folder:
        path = Path(folder, "piece.pt2")
        path.write_bytes(package)
        # Otherwise a run waits on an event of the device's, which cannot be captured. -1 is the current device.
        is_single_threaded = not device.has_host_tensors
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", is_single_threaded, 1, -1)
    return loader.run
