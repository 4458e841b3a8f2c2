"""The size of large reports, and how long they take to write and Chromium takes to open them.

    python -m benchmarks.large_report FOLDER [outcomes] [pairs] [legend]

`outcomes` is a simulated study of 20 outcomes by 10 analyses. The others are overviews of made-up
results, which repeat the demo's question: 45 pairs of drugs by 20 outcomes by 4 analyses, and 231
by 32 by 6. Results that are in FOLDER already are used again. It needs chromium on the PATH, and
playwright.
"""

import shutil
import sys
import time
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright

import ohdsi_lite
from ohdsi_lite.run.report import write_report
from testbed.many_pairs import write_every_pair

PERSONS, MORE_OUTCOMES, OPENINGS = 20_000, 18, 5
OVERVIEWS = {"pairs": (10, 20, 4), "legend": (22, 32, 6)}  # drugs, outcomes and analyses
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MORE_ANALYSES = """
[analyses]
weighted = { same_as = "crude", adjustment = { method = "weight" } }
series = { design = "sccs", splines = [] }
series_30_days = { same_as = "series", time_at_risk = { end = "cohort_start + 30" } }
series_all_events = { same_as = "series", first_outcome_only = false }
self_controlled = { design = "self_controlled_cohort" }
case_control = { design = "case_control", controls_per_case = 2 }
crossover = { design = "case_crossover", controls_per_case = 2 }
"""
# The time from the request until the page has loaded, run its script and painted a frame.
OPENED = """() => new Promise(done =>
    requestAnimationFrame(() => setTimeout(() => done(performance.now() / 1000))))"""


def run_large_study(folder: Path) -> None:
    """The demo's study, unblinded, with the commonest other conditions as further outcomes."""
    simulation = ohdsi_lite.simulate(folder, persons=PERSONS)
    text = simulation.study.read_text("utf-8")
    controls = pd.read_csv(folder / "negative_controls.csv").concept_id
    recorded = pd.read_parquet(simulation.cdm / "condition_occurrence.parquet")
    ancestors = pd.read_parquet(simulation.cdm / "concept_ancestor.parquet")
    taken = ancestors.descendant_concept_id[ancestors.ancestor_concept_id.isin(controls)]
    counts = recorded.condition_concept_id.value_counts().drop([0, *taken], errors="ignore")
    others = [concept for concept in counts.index if str(concept) not in text][:MORE_OUTCOMES]
    cohorts = "".join(f"condition_{each} = {{ conditions = [{each}] }}\n" for each in others)
    names = "".join(f'"condition_{each}", ' for each in others)
    text = text.replace("[cohorts]\n", f"blind = false\n[cohorts]\n{cohorts}")
    study = folder / "large.toml"
    study.write_text(text.replace("outcomes = [", f"outcomes = [{names}") + MORE_ANALYSES, "utf-8")
    ohdsi_lite.run_study(study, cdm=simulation.cdm, out=folder / "results", threads=1)


def seconds_to_open(report: Path) -> pd.DataFrame:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        seconds = []
        for _ in range(OPENINGS):
            page = browser.new_page()  # with nothing cached
            tools = page.context.new_cdp_session(page)
            tools.send("Performance.enable")
            page.goto(report.resolve().as_uri())
            on_the_clock = page.evaluate(OPENED)
            used = {m["name"]: m["value"] for m in tools.send("Performance.getMetrics")["metrics"]}
            seconds.append({"on the clock": on_the_clock, "CPU of the tab": used["ProcessTime"]})
            page.close()
    return pd.DataFrame(seconds)


def results_of(name: str, folder: Path) -> Path:
    if name == "outcomes":
        if not (folder / "results").exists():
            run_large_study(folder)
        return folder / "results"
    if not (source := folder / "demo/results").exists():
        simulation = ohdsi_lite.simulate(source.parent, persons=12_000)
        ohdsi_lite.run_study(simulation.study, cdm=simulation.cdm, out=source)
        ohdsi_lite.unblind(source, reason="A benchmark", override=True)
    if not (folder / name).exists():
        drugs, outcomes, analyses = OVERVIEWS[name]
        write_every_pair(
            source,
            folder / name,
            [f"hydrochlorothiazide {n + 1}" for n in range(drugs)],
            [f"myocardial infarction {n + 1}" for n in range(outcomes)],
            analyses,
        )
    return folder / name


def main(folder: Path, names: list[str]) -> None:
    for name in names:
        results, start = results_of(name, folder), time.process_time()
        report = write_report(results)
        print(f"{name}: written in {time.process_time() - start:.1f} CPU s")
        html = report.read_text("utf-8")
        print(f"{html.count('<figure')} figures and {html.count('<table')} tables")
        print(f"{report.stat().st_size / 1e6:.1f} MB; the limit is 15")
        print(f"Seconds to open, of {OPENINGS} times; the limit is 2")
        print(seconds_to_open(report).agg(["min", "median", "max"]).round(2))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["outcomes", *OVERVIEWS])
