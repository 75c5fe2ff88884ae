"""Repacked weights kept on disk, so that a later start maps them and neither reads nor quantises the checkpoint."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from fuseplane.backend import InputScale, LinearKernel, LinearWeight, Runtime, Saved
from fuseplane.config import EngineSettings
from fuseplane.config.base import cache_folder
from fuseplane.loading.description import ModelDescription
from fuseplane.loading.sources import Source
from fuseplane.loading.tensor_file import DamagedFileError, TensorFile, write_tensor_file
from fuseplane.loading.weights import Weight, load_weights
from fuseplane.log import logger
from fuseplane.models.config import TransformersConfig
from fuseplane.plugins import Plugins

SMALLEST_BYTES = 32 << 20  # fewer are repacked about as fast as a key is made
SETTLE_SECONDS = 2.0  # the coarsest clock of a file system: a younger file could change and keep its times
_DEFAULT_SHARE = 0.1  # of the disk


class WeightCache:
    """One file for each model and layout. It appears whole or not at all, and no fault of the disk stops a start."""

    def __init__(self, settings: EngineSettings, model: ModelDescription, plugins: Plugins) -> None:
        self._settings, self._files, self._plugins = settings, model.files, plugins
        # A checkpoint's own code may compute its weights, and no key covers that code.
        may_run_code = settings.trust_remote_code and isinstance(model.config, TransformersConfig)
        self._is_on = settings.weight_cache_space != 0 and settings.load_format != "dummy" and not may_run_code
        self._folder = cache_folder(settings.compilation_config.cache_dir) / "weights"

    def load(
        self,
        weights: Sequence[Weight],
        source: Source,
        kernel_for: Callable[[LinearWeight], LinearKernel],
        runtime: Runtime,
    ) -> dict[Weight, Any]:
        """As `load_weights`."""
        linear = {one: kernel_for(one) for one in weights if isinstance(one, LinearWeight)}
        restorers = {one: kernel.restore for one, kernel in linear.items() if kernel.restore}
        kept: list[Weight] = [*restorers, *(one for one in weights if isinstance(one, InputScale))]
        if not self._is_on or sum(one.num_bytes for one in kept) < SMALLEST_BYTES:
            return load_weights(weights, source, kernel_for, runtime)
        settings = self._settings.model_dump(include={"quantization", "hf_overrides", "model_impl"})
        kernels = [linear[one].name for one in restorers], runtime.device.architecture, runtime.device.options
        path = self._folder / f"{_digest(self._files.found[0].absolute(), settings, kept, kernels)}.weights"
        code = _digest(torch.__version__, version("transformers"), self._plugins.fingerprint())
        header: dict[str, Any] = {"code": code, "files": _versions(self._files.found)}
        if rows := self._read(path, header):
            logger.info("mapped the repacked weights in %s", path)
            mapped: dict[Weight, Any] = {
                one: restorers[one](one, row, runtime) if isinstance(one, LinearWeight) else row[0]
                for one, row in zip(kept, rows, strict=True)
            }
            return mapped | load_weights([one for one in weights if one not in mapped], source, kernel_for, runtime)
        is_settled = all(one and abs(time.time() - one[-1] / 1e9) >= SETTLE_SECONDS for one in header["files"].values())
        loaded = load_weights(weights, source, kernel_for, runtime)
        self._files.check_unchanged()
        if is_settled and _versions(self._files.found) == header["files"]:
            rows = [loaded[one].saved() if isinstance(one, LinearWeight) else [loaded[one].cpu()] for one in kept]
            # The engine serves meanwhile. The thread is no daemon, so a short program waits for it as it exits.
            threading.Thread(
                target=self._write, args=(path, header, rows), name="fuseplane-weight-cache", daemon=False
            ).start()
        return loaded

    def _read(self, path: Path, header: dict[str, Any]) -> list[Saved] | None:
        try:
            file = TensorFile(path)
            # The start that wrote it may have read more of the model's files, such as its tokenizer's.
            now = _versions(map(Path, file.header["files"])) | header["files"]
            if file.header != header | {"files": now}:
                return None
            rows = file.rows()
        except OSError:
            return None
        except DamagedFileError:
            logger.warning("%s is damaged, so the weights are repacked from the checkpoint", path)
            return None
        with suppress(OSError):
            os.utime(path)
        return rows

    def _write(self, path: Path, header: dict[str, Any], rows: Sequence[Saved]) -> None:
        num_bytes = sum(field.nbytes for row in rows for field in row if isinstance(field, torch.Tensor))
        partial = path.with_name(f"{uuid4().hex}.partial")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if reason := self._make_room(num_bytes):
                return logger.info("the repacked weights are not kept for the next start, since %s", reason)
            with partial.open("xb") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # which tells other processes that its writer lives
                write_tensor_file(file, header, rows)
                file.flush()
                partial.replace(path)
        except OSError as error:
            logger.warning(
                "the repacked weights cannot be kept in %s (%s), so every start repacks them; "
                "set FUSEPLANE_CACHE_DIR to another folder, or weight_cache_space to 0",
                *(self._folder, error.strerror),
            )
        finally:
            with suppress(OSError):
                partial.unlink()

    def _make_room(self, num_bytes: int) -> str | None:
        """Removes what killed writers left, and the least recently used. A process that maps one of those keeps it."""
        for partial in self._folder.glob("*.partial"):
            with suppress(OSError), partial.open("r+b") as file:
                if os.fstat(file.fileno()).st_size:  # an empty one may be about to be locked
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    partial.unlink()
        entries = {path: status for path, status in _versions(self._folder.iterdir()).items() if status}
        used = sum(size for size, *_ in entries.values())
        disk, space = shutil.disk_usage(self._folder), self._settings.weight_cache_space
        limit = disk.total * _DEFAULT_SHARE if space is None else space * (1 << 30)
        if num_bytes > limit:
            return f"their {num_bytes / (1 << 30):.1f} GiB exceed weight_cache_space ({limit / (1 << 30):.1f} GiB)"
        if num_bytes > (room := (disk.free + used) / 2):
            return f"they would take over half of the free space in {self._folder}"
        for path in sorted(entries, key=lambda path: entries[path][2]):
            if used + num_bytes > min(limit, room) and path.endswith(".weights"):
                Path(path).unlink(missing_ok=True)
                used -= entries[path][0]
        return None


def _digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:32]


def _versions(paths: Iterable[Path]) -> dict[str, list[int] | None]:
    """Each file's size, inode, modification time and change time. No program can set the last."""
    versions: dict[str, list[int] | None] = {}
    for path in paths:
        versions[name := str(path.absolute())] = None
        with suppress(OSError):
            status = path.stat()
            versions[name] = [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    return versions
