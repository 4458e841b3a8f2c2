from ohdsi_lite.designs.cohort_method import DESIGN
from ohdsi_lite.results.store import open_results
from ohdsi_lite.store.folder import OutputFolder


def page(folder):
    return OutputFolder(folder).report.read_text(encoding="utf-8")


def test_risks_and_their_drift_appear_only_after_unblinding(demo_run):
    for words in ("Absolute risks", "Proportional hazards"):
        assert words not in page(demo_run.blinded)
        assert words in page(demo_run.unblinded)
    assert "Whom the result speaks for" in page(demo_run.blinded)


def test_risk_differences_are_those_of_the_store_for_each_thousand(demo_run):
    with open_results(demo_run.unblinded) as results:
        differences = results["risk_difference"].difference.dropna()
        calibrated = results["absolute_effect"].query("measure == 'risk'").cal_difference.dropna()
    text = page(demo_run.unblinded).replace("\N{MINUS SIGN}", "-")
    assert {f">{1000 * each:z.1f} (" in text for each in differences} == {True}
    assert {f"{1000 * each:z.1f}" in text for each in calibrated} == {True}


def test_each_outcome_model_names_its_ratio():
    names = [DESIGN.measure({"outcome_model": m}) for m in ("cox", "poisson", "logistic")]
    assert names == ["hazard ratio", "rate ratio", "odds ratio"]
