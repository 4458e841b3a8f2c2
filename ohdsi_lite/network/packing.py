"""Making a study ready to send to other sites."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.study.package import write_package
from ohdsi_lite.study.reading import GivenStudy, draft_of


def pack_study(study: GivenStudy, file: str | PathLike[str]) -> str:
    """Write the package of a study, and give its protocol hash."""
    protocol = draft_of(study).finish()
    write_package(protocol, Path(file))
    return protocol.protocol_hash
