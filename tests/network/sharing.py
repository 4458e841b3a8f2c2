"""Opening bundles as an outsider does, and making altered ones."""

import io
import json
import zipfile

import pandas as pd

from ohdsi_lite.io import zips


def members_of(path):
    with zipfile.ZipFile(path) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def tables_of(path):
    return {
        name.removesuffix(".csv"): pd.read_csv(io.BytesIO(content), float_precision="round_trip")
        for name, content in members_of(path).items()
        if name.endswith(".csv")
    }


def write(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        for name, content in members.items():
            zipped.writestr(name, content)
    return path


def resealed(members, **changes):
    """With a manifest that matches, as anyone who alters a zip can write."""
    facts = json.loads(members[zips.MANIFEST]) | changes
    rest = {name: content for name, content in members.items() if name != zips.MANIFEST}
    return zips.with_manifest(rest, facts.pop("format"), facts.pop("format_version"), **facts)


def elsewhere(path):
    """The bundle, as if another database had given the same results."""
    return write(path, resealed(members_of(path), source=path.name))
