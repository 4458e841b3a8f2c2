"""Input at and past each limit of docs/reference/limits.md, read with little memory to spare.

Prints what became of each case, as JSON. A process of its own, since the cap cannot be lifted.
"""

import json
import resource
import sys
import zipfile
from collections.abc import Iterable
from itertools import chain, repeat
from pathlib import Path

import pyarrow as pa

from ohdsi_lite import InputError
from ohdsi_lite.calibration.estimate_table import EstimateTable
from ohdsi_lite.cdm.cohorts.definitions import with_files_read
from ohdsi_lite.cdm.files.locate import unpack
from ohdsi_lite.controls.evidence import read_evidence
from ohdsi_lite.controls.lists import read_outcome_controls
from ohdsi_lite.network.bundles import read_bundles
from ohdsi_lite.network.meta import meta
from ohdsi_lite.prediction.model import RiskModel
from ohdsi_lite.prediction.people import PersonTable
from ohdsi_lite.prediction.transport.summary import read_summary
from ohdsi_lite.study.reading import read_study
from ohdsi_lite.study.site import read_site
from testbed.atlas_json import new_users, rule
from testbed.studies import STUDY

MB = 1_000_000
SPARE_BYTES = 250 * MB


def lines(*parts: Iterable[str]):
    def write(path):
        with path.open("w", encoding="utf-8") as file:
            file.writelines(chain(*parts))

    return write


def text(content):
    return lines([content])


def sized(size):
    def write(path):
        with path.open("wb") as file:
            file.truncate(size + 1)

    return write


def zip_of_zeros(name, megabytes, members=1):
    def write(path):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
            for number in range(members):
                with zipped.open(f"{number}/{name}", "w") as member:
                    member.writelines(repeat(bytes(MB), megabytes))

    return write


def study(path):
    return len(read_study(path).finish().cohorts)


def risks(path):
    return len(PersonTable(path, ["time", "event", "risk"]).risks())


def cohort(key):
    return lambda path: with_files_read({key: path.name}, path.parent)


def with_tables(table, count):
    return lines([STUDY], map(table.format, range(count)))


def with_controls(count):
    return text(STUDY.replace("[1000, ", str(list(range(10_000, 10_000 + count - 12)))[:-1] + ", "))


def cdm_zip(path):
    return unpack(path, path.parent, bool)


COHORT, ANALYSIS = "[cohorts.c{}]\ndrugs = [1]\n", '[analyses.a{}]\nsame_as = "crude"\n'
RULES = [rule("Has asthma", "ConditionOccurrence", 1, 1)] * 51
ESTIMATES, SITES = "log_rr,se_log_rr,true_log_rr\n", "database,log_rr,se_log_rr\n"

# By file name: how to write it, how to read it, and the result or a part of the refusal.
CASES = {
    "large study.toml": (sized(50 * MB), study, "limit of 50 MB"),
    "large model.json": (sized(100 * MB), RiskModel.load, "limit of 100 MB"),
    "large list.csv": (sized(5 * MB), read_outcome_controls, "limit of 5 MB"),
    "large evidence.csv": (sized(50 * MB), read_evidence, "limit of 50 MB"),
    "large estimates.csv": (sized(50 * MB), EstimateTable, "limit of 50 MB"),
    "large risks.csv": (sized(1000 * MB), risks, "limit of 1,000 MB"),
    "binary risks.csv": (sized(999 * MB), risks, "not UTF-8"),
    "long list.csv": (text("id\n" + "1\n" * 100_001), read_outcome_controls, "100,000 rows"),
    "full list.csv": (
        text("id\n" + "1\n" * 100_000),
        lambda path: len(read_outcome_controls(path)),
        100_000,
    ),
    "long estimates.csv": (text(ESTIMATES + "1,1,0\n" * 500_001), EstimateTable, "500,000 rows"),
    "long line.csv": (text("time,event,risk\n" + "," * MB * 2), risks, "1,000,000 characters"),
    "wide.csv": (text("id" + "," * 20_000 + "\n1\n"), read_outcome_controls, "20,000 columns"),
    "hollow.csv": (
        text("id" + ",x" * 9_000 + "\n" + "1\n" * 90_000),
        read_outcome_controls,
        "more headers than cells",
    ),
    "a million risks.csv": (
        lines(["time,event,risk\n"], (f"{n % 3000},{n % 2},0.{n}\n" for n in range(MB))),
        risks,
        MB,
    ),
    "sites.csv": (lines([SITES], map("{},0,1\n".format, range(501))), meta, "from 1 to 500"),
    "summary.csv": (
        lines(["covariate,level,n,mean\n"], map("a,{},9,0.03\n".format, range(31))),
        read_summary,
        "30 levels",
    ),
    "most cohorts.toml": (with_tables(COHORT, 19_997), study, 20_000),
    "cohorts.toml": (with_tables(COHORT, 19_998), study, "limit of 20,000"),
    "most analyses.toml": (with_tables(ANALYSIS, 498), study, 3),
    "analyses.toml": (with_tables(ANALYSIS, 499), study, "limit of 500"),
    "most controls.toml": (with_controls(20_000), study, 3),
    "controls.toml": (with_controls(20_001), study, "limit of 20,000"),
    "dotted key.toml": (text("a." * MB + "a = 1"), study, "100 levels"),
    "deep.toml": (text("a = " + "[" * MB), study, "100 levels"),
    "deep.json": (text("[" * 101 + "]" * 101), cohort("atlas"), "100 levels"),
    "rules.json": (text(json.dumps(new_users(InclusionRules=RULES))), cohort("atlas"), "50 rules"),
    "long.sql": (text("SELECT " + "1," * 100_000), cohort("sql"), "200,000 characters"),
    "site.toml": (text(f'cdm = "{"a" * 4_001}"'), read_site, "limit of 4,000"),
    "package.zip": (zip_of_zeros("study.json", 201), study, "limit of 200 MB"),
    "members.zip": (zip_of_zeros("a", 0, members=1_001), study, "1,000 members"),
    "bundle.zip": (zip_of_zeros("a.csv", 501), lambda path: read_bundles([path]), "of 500 MB"),
    "cdm.zip": (zip_of_zeros("person.csv", 101), cdm_zip, "200 times its size"),
}


def cap_memory():
    # The default pool reserves addresses that it never fills, and the cap counts them.
    pa.set_memory_pool(pa.system_memory_pool())
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))


def outcome(path, write, read):
    write(path)
    try:
        return read(path)
    except (InputError, MemoryError) as error:
        return f"{type(error).__name__}: {error}"
    finally:
        path.unlink()


if __name__ == "__main__":
    cap_memory()
    folder = Path(sys.argv[1])
    found = {name: outcome(folder / name, *case[:2]) for name, case in CASES.items()}
    print(json.dumps(found, default=repr))
