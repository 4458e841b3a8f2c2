"""Making a study ready to send to other sites."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import GivenStudy, read_study


def pack_study(study: GivenStudy, file: str | PathLike[str]) -> str:
    """Pack a study and all that it names, for other sites to run unchanged.

    Args:
        study: A study file, a Strategus specification, or a dict of the same shape.
        file: The zip to write. `check_study` and `run_study` take it in place of the study file.

    Returns:
        The protocol hash, which is the same at every site that runs the package.

    Example:
        >>> pack_study("study.toml", "study.zip")
    """
    protocol = read_study(study).finish()
    write_package(protocol, Path(file))
    return protocol.protocol_hash
