"""A design is declared in its own folder, and the rest of the package reads the declaration."""

import re
import subprocess
import sys
from pkgutil import resolve_name

import pytest

from ohdsi_lite.designs import DESIGN_TABLES, DESIGNS, DIAGNOSTIC_LABELS, describe_analysis
from ohdsi_lite.designs.common.view import AnalysisView
from ohdsi_lite.io.resources import PACKAGE, data_folder

pytestmark = pytest.mark.slow

# The registry, the demos, OHDSI's formats and the reference's prose.
MAY_NAME_DESIGNS = {
    "results/descriptions.toml",
    "study/descriptions.toml",
    "designs/__init__.py",
    "demo.py",
    "network/export/strategus.py",
    "network/export/hades.py",
}

every_design = pytest.mark.parametrize("name", DESIGNS)


@every_design
def test_no_design_is_named_outside_its_folder(name):
    spelt = re.compile(name.replace("_", r"[\s_-]*"), re.IGNORECASE)
    files = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.toml")]
    naming = {
        f.relative_to(PACKAGE).as_posix() for f in files if spelt.search(f.read_text("utf-8"))
    }
    own = (f"designs/{name}/", "_data/", "network/hades/", "study/strategus/")
    outside = {file for file in naming if not file.startswith(own)}
    assert "designs/__init__.py" in outside
    assert outside <= MAY_NAME_DESIGNS


@every_design
def test_what_a_design_names_exists_and_agrees_with_the_others(name):
    design = DESIGNS[name]
    assert callable(design.prepare)
    assert issubclass(resolve_name(design.view), AnalysisView)
    assert (data_folder("templates") / "report" / design.template).is_file()
    assert {*design.exports, *design.stand_ins} <= design.tables.keys()
    assert design.attrition in ("attrition", *design.exports)
    assert design.tables.items() <= DESIGN_TABLES.items()
    assert all(DIAGNOSTIC_LABELS[key] == gauge.label for key, gauge in design.gauges.items())


@every_design
def test_a_description_tells_a_minor_setting_only_where_it_is_changed(name):
    settings = DESIGNS[name].settings
    usual, limited = (describe_analysis(settings(design=name, min_age=a)) for a in (None, 71))
    assert "71" in limited
    assert set(usual.split(". ")) < set(limited.split(". "))


def test_the_results_have_every_design_s_tables_without_its_analysis_or_plots():
    program = "import sys, ohdsi_lite.results.schema as s; print(*s.metadata.tables, *sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert DESIGN_TABLES.keys() <= set(names)
    analyses = {design.analysis.rpartition(".")[0] for design in DESIGNS.values()}
    assert not {"matplotlib", "numba", "scipy", "ohdsi_lite.cdm.source", *analyses} & set(names)
