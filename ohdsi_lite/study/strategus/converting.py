"""Writing a specification's translation for people to read and edit."""

from os import PathLike
from pathlib import Path

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.io.writing import write_whole
from ohdsi_lite.study.reading import parse_translation
from ohdsi_lite.study.strategus.files import read_specification
from ohdsi_lite.study.strategus.specification import translate
from ohdsi_lite.study.writing import STUDY_FILE, study_files


def convert_specification(
    specification: str | PathLike[str],
    *,
    out: str | PathLike[str],
    apply_overrides: bool = False,
    progress: Progress | None = None,
) -> Path:
    """Write a Strategus specification as a commented study file, with its cohorts beside it.

    Args:
        specification: The specification's JSON file, which may be gzipped.
        out: The folder to write to. No file in it is replaced.
        apply_overrides: Whether to use an outcome's own look-back and time at risk, which HADES
            ignores. Without it, the study has the specification's estimates and protocol hash.
        progress: Is told of the warnings. By default only a notebook shows them.

    Returns:
        The path of the study file.

    Example:
        >>> convert_specification("specification.json", out="study")
    """
    path, folder = Path(specification), Path(out)
    translated = translate(read_specification(path), apply_overrides=apply_overrides)
    raw = translated.titled(path)
    study = parse_translation(raw, translated).finish()
    heading = (
        f"Converted from the Strategus specification {path.name}. Until it is edited, this study "
        f"has the protocol hash {study.protocol_hash}. For results that HADES sites can pool, "
        "run the specification itself."
    )
    files = study_files(raw, study, [heading, *translated.notices])
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    if taken := [folder / name for name in files if (folder / name).exists()]:
        raise InputError(f"{taken[0]} exists already. Choose another folder.")
    # The study file comes last, so that it is never there without its cohorts.
    for name, text in reversed(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / name, text.encode(), shared=True)
    with watching(progress) as shown:
        for notice in translated.notices:
            shown.warn(notice)
    return folder / STUDY_FILE
