"""The core's fusions, in the order in which they run. A backend's cells say which of them a device gets."""

from fuseplane.compiler.fusions import rope_kvcache

CORE_FUSIONS = (*rope_kvcache.FUSIONS,)
