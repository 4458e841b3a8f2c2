"""Making a study ready to send to other sites."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import read_study


def pack_study(study: str | PathLike[str], file: str | PathLike[str]) -> str:
    """Write the package of a study file, and give its protocol hash."""
    protocol = read_study(Path(study)).finish()
    write_package(protocol, Path(file))
    return protocol.protocol_hash
