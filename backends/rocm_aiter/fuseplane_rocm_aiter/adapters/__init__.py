"""Adapters for AITER. This module imports neither them nor it."""

from pathlib import Path

from fuseplane_gpu.package import Package

MODULES: dict[str, str] = {}
ADAPTERS = Package(__name__, Path(__file__).parent, MODULES, {"aiter": "fuseplane_rocm_aiter.emulator"})
