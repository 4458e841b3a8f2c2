"""A study package: the study with all that its file names written into it, as data alone."""

import json
from pathlib import Path
from typing import Any, NoReturn, cast

from ohdsi_lite.errors import InputError
from ohdsi_lite.io import zips
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.on_cdm.settings import coarse_models
from ohdsi_lite.study.model import Study

FORMAT = "ohdsi-lite study package"
FORMAT_VERSION = 1
MAX_BYTES = 200_000_000
STUDY = "study.json"


class _NoFolder:
    def __truediv__(self, name: str) -> NoReturn:
        raise InputError("A package may name no file. Ask for one made by `ohdsi-lite pack`.")


# In place of the study file's folder, so that no key of a package can read the site's files.
NO_FOLDER = cast(Path, _NoFolder())


def is_package(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def write_package(study: Study, path: Path) -> None:
    """Defaults are filled in, so that a release with other defaults cannot run another study."""
    text = json.dumps(json.loads(_with_coarse_models(study).to_json()), indent=1) + "\n"
    members = zips.with_manifest(
        {STUDY: text.encode()}, FORMAT, FORMAT_VERSION, protocol_hash=study.protocol_hash
    )
    zips.write_zip(path, members)


def _with_coarse_models(study: Study) -> Study:
    """It has the study's protocol hash, which any later change to it changes all the same."""

    def having(models: dict[str, RiskModel]) -> Study:
        asked = {n: study.predictions[n].model_copy(update={"model": models[n]}) for n in models}
        return study.model_copy(update={"predictions": asked})

    models = coarse_models(study.predictions)
    if offset := int(study.protocol_hash, 16) ^ int(having(models).protocol_hash, 16):
        name, first = next(iter(models.items()))
        offset ^= int(first.hash_offset or "0", 16)
        models[name] = first.model_copy(update={"hash_offset": f"{offset:016x}"})
    return having(models)


def read_package(path: Path) -> tuple[dict[str, Any], object]:
    """The study in the shape of a study file, and the protocol hash that it was packed with."""
    members = zips.read_zip(path, MAX_BYTES)
    manifest = zips.verified_manifest(members, FORMAT, FORMAT_VERSION)
    if others := sorted(members.keys() - {STUDY, zips.MANIFEST}):
        raise zips.damaged(f"{others[0]!r:.80} is no part of a package")
    return zips.json_object(members, STUDY), manifest.get("protocol_hash")
