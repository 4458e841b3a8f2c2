"""A small report of every kind, in which the user's names are markup or formulas."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import ohdsi_lite
from ohdsi_lite.network.export.writing import steward_page_of, write_masked_report
from ohdsi_lite.run.report import write_report
from ohdsi_lite.run.view import comparisons
from ohdsi_lite.simulation import risk_world
from ohdsi_lite.simulation.output import render
from testbed import sites as simulated
from testbed.many_pairs import write_every_pair
from testbed.populations import pair
from testbed.risks import HORIZON, simulate_risks
from testbed.studies import CONTROLS, STUDY, write_study
from testbed.timelines import ASTHMA

SCRIPT = "<script>alert(1)</script>"
FORMULA = "=1+1"
LONG = "a_name_that_is_wider_than_a_phone_and_has_no_space_to_break_at"
DRUGS, OUTCOMES = [SCRIPT, FORMULA, "a drug", "another", LONG], [f"outcome {n}" for n in range(6)]
KINDS = (
    *("blinded", "subgroups", "overview"),
    *("study", "masked", "steward", "benchmark", "network", "risk_study", "risk_network"),
    *("calibration", "meta", "validation", "development", "thresholds", "transport"),
    *("risk_masked", "network_overview", "sequential", "protocol"),
)
OTHER_DESIGNS = f"""
[analyses."{FORMULA}"]
design = "sccs"
splines = []

[analyses.self_controlled]
design = "self_controlled_cohort"

[analyses.{LONG}]
design = "case_control"

[analyses.crossover]
design = "case_crossover"
"""
INCIDENCE = """
[incidence.rates]
targets = ["hypertension"]
outcomes = ["heart_attack"]
times_at_risk = [{ end = "cohort_start + 365" }, { end = "cohort_start + 1826" }]
strata = ["sex"]
"""
# By site, the events on each arm of outcomes on which the sites differ, agree, and have too few.
NETWORK = {
    SCRIPT: {SCRIPT: (800, 400), "alike": (600, 400), "rare": (12, 10)},
    FORMULA: {SCRIPT: (650, 400), "alike": (610, 400), "rare": (9, 11)},
    LONG: {SCRIPT: (1100, 400), "alike": (590, 400), "rare": (14, 9)},
    "Unbalanced": {SCRIPT: (1, 1), "alike": (1, 1), "rare": (1, 1)},
}


def write_examples(folder, cdm):
    """Each is KIND.html, and figures.json has the names that the API gives to its figures."""
    results = _studies(folder, cdm) | _risk_studies(folder) | _without_a_study()
    results |= _before_and_after_unblinding(folder, cdm)
    write_every_pair(folder / "subgroups", folder / "overview", DRUGS, OUTCOMES, analyses=2)
    write_report(folder / "overview").rename(folder / "overview.html")
    names = {}
    for kind, result in results.items():
        page = (ohdsi_lite.open_results(result) if isinstance(result, Path) else result)._page()
        names[kind] = list(page.figures())
        if (folder / kind).is_dir():
            (folder / kind / "report.html").rename(folder / f"{kind}.html")
        else:
            page.write(folder / f"{kind}.html")
    (folder / "figures.json").write_text(json.dumps(names))


def _studies(folder, cdm):
    study = write_study(
        folder,
        ("ace =", f'"{SCRIPT}" ='),
        ('"ace"', f'"{SCRIPT}"'),
        ('title = "A small study"', f'title = "{SCRIPT}"\nblind = false'),
        ("[controls]", "[controls]\npositive_effect_sizes = [2]\nmin_events_to_model = 30"),
        text=STUDY + OTHER_DESIGNS,
    )
    ohdsi_lite.run_study(study, cdm=cdm, out=folder / "study", threads=1)
    write_masked_report(folder / "study", min_cell_count=50).rename(folder / "masked.html")
    ohdsi_lite.write_protocol(study, folder / "protocol.html")
    bundle = ohdsi_lite.export_bundle(folder / "study", SCRIPT, folder / "study.zip")
    steward_page_of(bundle).rename(folder / "steward.html")

    pairs = {"target_id": 100, "comparator_id": 200, "outcome_id": CONTROLS, "stratum": SCRIPT}
    pd.DataFrame(pairs).to_csv(folder / "pairs.csv", index=False)
    text = '[benchmark]\nreference_set = "pairs.csv"\n[analyses' + STUDY.split("[analyses", 1)[1]
    ohdsi_lite.run_benchmark(
        write_study(folder, text=text), cdm=cdm, out=folder / "benchmark", threads=1
    )

    _networks(folder)
    return {kind: folder / kind for kind in ("study", "benchmark", "network")}


def _networks(folder):
    controls = {f"control {i}": (380 + 8 * i, 400) for i in range(8)}
    sites = [
        simulated.site(name, events, controls, verdict="sealed" if name == "Unbalanced" else "open")
        for name, events in NETWORK.items()
    ]
    files = [simulated.write(site, folder / f"{n}.zip") for n, site in enumerate(sites)]
    ohdsi_lite.combine(files, out=folder / "network")
    pairs = [("new", "old"), ("new", SCRIPT), ("old", SCRIPT)]
    files = [
        simulated.write(simulated.in_comparisons(site, pairs), folder / f"pairs-{n}.zip")
        for n, site in enumerate(sites)
    ]
    with patch.object(comparisons, "MOST_ESTIMATES", 8):
        pooled = ohdsi_lite.combine(files, out=folder / "many_pooled", method="fixed")
    pooled.report.rename(folder / "network_overview.html")


def _before_and_after_unblinding(folder, cdm):
    study = write_study(
        folder,
        ("A small study", SCRIPT),
        ("angioedema =", f"asthma = {{ conditions = [{ASTHMA}] }}\nface_swelling ="),
        ('"angioedema"', '"face_swelling"'),
        ("[controls]", "[controls]\npositive_effect_sizes = []"),
        text=STUDY + '[subgroups]\nwith_asthma = { cohort = "asthma" }',
    )
    ohdsi_lite.run_study(study, cdm=cdm, out=folder / "blinded", threads=1)
    shutil.copytree(folder / "blinded", folder / "subgroups")
    ohdsi_lite.unblind(folder / "subgroups", reason="A test", threads=1)
    return {kind: folder / kind for kind in ("blinded", "subgroups")}


def _risk_studies(folder):
    model = {
        "name": SCRIPT,
        "horizon": 5,
        "time_unit": "years",
        "center": risk_world.CENTER,
        "baseline_survival": float(np.exp(-5 * risk_world.YEARLY_HAZARD)),
        "predictors": {name: {"coefficients": [b]} for name, b in risk_world.COEFFICIENTS.items()},
    }
    (folder / "model.json").write_text(json.dumps(model))
    text = render("risk_study.toml").replace("predictions.heart_attack", f'predictions."{SCRIPT}"')
    text += INCIDENCE
    cdm, out = folder / "risk_cdm", folder / "risk_study"
    risk_world.write_risk_cdm(risk_world.draw_people(seed=0, count=1500), cdm, 0)
    ohdsi_lite.run_study(write_study(folder, text=text), cdm=cdm, out=out, threads=1)
    bundle = ohdsi_lite.export_bundle(out, FORMULA, folder / "risk.zip")
    write_masked_report(out).rename(folder / "risk_masked.html")
    ohdsi_lite.combine([bundle], out=folder / "risk_network")
    return {kind: folder / kind for kind in ("risk_study", "risk_network")}


def _without_a_study():
    names = [SCRIPT, FORMULA, "+x", "-x", "@x", 'a "b", c', LONG]
    estimates = pd.DataFrame(
        {
            "outcome_name": [*names, "harm", "nothing"],
            "log_rr": [-0.3, 0.1, 0.2, -0.1, 0.4, 0.0, 0.3, 2.5, 0.1],
            "se_log_rr": 0.15,
            "true_log_rr": [0.0] * len(names) + [None, None],
        }
    )
    sites = pd.DataFrame(
        {"database": names, "log_rr": [2.4, -0.2, 0.9, 0.1, 0.4, 3.1, 0.7], "se_log_rr": 0.3}
    )
    looks = pd.DataFrame(
        {"outcome": name, "look": look, "observed": events * look, "expected": 5 * look}
        | {"negative_control": name != SCRIPT}
        for name, events in zip(names, (12, 4, 5, 6, 5, 4, 6), strict=True)
        for look in (1, 2, 3)
    )
    people = simulate_risks(600).rename(columns={"risk": SCRIPT, "true_risk": LONG})
    predictors = {"age": {"knot_count": 3}, "marker": {"cap": 5, "log": True}}
    plan = {"name": SCRIPT, "horizon": HORIZON, "predictors": predictors}
    source, target = (each.assign(x3=each.x3.map({0: SCRIPT, 1: FORMULA})) for each in pair())
    return {
        "calibration": ohdsi_lite.calibrate(estimates),
        "meta": ohdsi_lite.meta(sites),
        "sequential": ohdsi_lite.sequential(looks, looks=3),
        "validation": ohdsi_lite.validate(
            people, HORIZON, risk=SCRIPT, compare_risk=LONG, threshold=0.2
        ),
        "development": ohdsi_lite.develop(plan, people, bootstrap=10),
        "thresholds": ohdsi_lite.thresholds(people, HORIZON, risk=SCRIPT),
        "transport": ohdsi_lite.transport(source, target, bootstrap=0),
    }
