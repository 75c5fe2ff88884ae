"""A vendor's toolkit: the build of PyTorch that goes with it, and the headers that Inductor needs.

Inductor takes the folder above the vendor's compiler for the toolkit, which is wrong when the one on the path is a link
or a script. Looking for the toolkit imports no PyTorch.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from shutil import which

from fuseplane.backend import Device, Inductor, Unavailable
from fuseplane_gpu import installed

# Inductor would sort, widen the weight at every step, and run every adapter on every row.
_SPARED = frozenset({"route", "head_linear", "lora"})


@dataclass(frozen=True)
class Toolkit:
    name: str  # in lower case, it is also the extra that brings Triton
    torch_version: str  # what PyTorch's build for it sets in `torch.version`
    variables: tuple[str, str]  # that name its folder; `torch.utils.cpp_extension` keeps its guess under the first
    compiler: str
    usual_home: str
    headers: tuple[str, ...]

    def usable(self, device: Device) -> Device | Unavailable:
        """The device that a probe has found, unless PyTorch is another build or Triton is missing."""
        if not (version := installed.torch_version()).get(self.torch_version):
            reason = f"PyTorch {version.get('__version__')} is not built for {self.name}; install the build that is"
        elif not installed.is_installed("triton"):
            reason = f"Triton is not installed; install fuseplane[{self.name.lower()}]"
        else:
            return device
        return Unavailable(f"{device.name} is here, but {reason}", device)

    def inductor(self) -> Inductor | None:
        """Without the headers there is none: `custom_ops` is then `all`, and the plain ops run our kernels."""
        if not installed.torch_version().get(self.torch_version):  # this machine only plans for the device
            return Inductor(spares=_SPARED)
        home = self.find()
        return Inductor(spares=_SPARED, environment=partial(self.building_with, home)) if home else None

    def find(self) -> Path | None:
        """The first of the usual places whose `include` has the headers."""
        homes = (home for place in self.places() for home in (place, *sorted(place.glob("targets/*"))))
        return next((home for home in homes if all((home / "include" / one).is_file() for one in self.headers)), None)

    def places(self) -> Iterator[Path]:
        yield from map(Path, filter(None, map(os.environ.get, self.variables)))
        if compiler := which(self.compiler):
            yield Path(compiler).resolve().parent.parent
        yield Path(self.usual_home)

    @contextmanager
    def building_with(self, home: Path) -> Iterator[None]:
        """Inside, Inductor builds against the toolkit in this folder."""
        from unittest.mock import patch

        with patch.object(import_module("torch.utils.cpp_extension"), self.variables[0], str(home)):
            yield
