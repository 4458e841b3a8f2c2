"""Is this method valid for this question? Self-validating studies on an OMOP CDM."""

from ohdsi_lite.errors import InputError
from ohdsi_lite.version import __version__

__all__ = ["InputError", "__version__"]
