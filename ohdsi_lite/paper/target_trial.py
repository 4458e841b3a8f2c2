"""The trial that an analysis emulates, component by component, beside what is done in its place."""

from typing import NamedTuple

from ohdsi_lite.designs import DESIGNS, words
from ohdsi_lite.designs.words import Estimand, StoredSettings
from ohdsi_lite.report.formats import capital
from ohdsi_lite.study.methods_text import analysis_sentences

# The topics of the methods text that emulate each component. All others belong to the last.
_TOPICS = {
    "Eligibility": ("counting", "washout", "restrictions", "nesting", "eligibility", "follow-up"),
    "Treatment strategies": ("design", "both"),
    "Assignment": ("comparison", "covariates", "score", "trimming", "adjustment", "balance"),
    "Outcomes": (),
    "Follow-up": ("time at risk", "observed"),
    "Causal contrast": (),
    "Analysis": (),
}


class TrialComponent(NamedTuple):
    name: str
    trial: str
    emulation: str


def target_trial(
    protocol: StoredSettings, analysis: str, arms: tuple[str, str], outcomes: str
) -> list[TrialComponent]:
    """`arms` and `outcomes` are in words."""
    settings = protocol["analyses"][analysis]
    design = DESIGNS[settings["design"]]
    estimand, timeline = design.estimand(settings), design.timeline(settings)
    told = analysis_sentences(protocol, settings)
    done = {name: [told.pop(t) for t in topics if t in told] for name, topics in _TOPICS.items()}
    done["Analysis"] += told.values()
    done["Eligibility"].append("The cohorts' own definitions applied too.")
    done["Assignment"].insert(0, "Treatment was not assigned, but read from the records.")
    done["Outcomes"].append("The same, as the outcomes' cohorts find them in the records.")
    done["Follow-up"].insert(0, f"Day 0 was {timeline.day_zero}.")
    contrast, caveat = _contrast(settings)
    done["Causal contrast"].append(f"Its observational analogue. {caveat}")
    who = ", ".join([*(estimand.restrictions or ["Any age, sex or date"]), *estimand.eligibility])
    strategies, assignment = _strategies(estimand, *arms)
    trial = {
        "Eligibility": "People who meet the cohorts' rules, and could follow either strategy. "
        f"{capital(who)}.",
        "Treatment strategies": strategies,
        "Assignment": assignment,
        "Outcomes": f"The occurrence of {outcomes}.",
        "Follow-up": f"{capital(estimand.time_at_risk)}.",
        "Causal contrast": contrast,
        "Analysis": f"The {design.measure(settings)}, with a 95% interval.",
    }
    return [TrialComponent(name, trial[name], " ".join(done[name])) for name in _TOPICS]


def _strategies(estimand: Estimand, target: str, comparator: str) -> tuple[str, str]:
    if estimand.comparator == words.OWN_TIME:
        return (
            f"A period on {target}, and a period without it.",
            "Each person has both periods, at random times, as in a crossover trial.",
        )
    other = f"start {comparator}" if estimand.comparator == words.COMPARATOR else "do not"
    return f"Start {target}, or {other}.", "At random, and without blinding."


def _contrast(settings: StoredSettings) -> tuple[str, str]:
    if settings.get("time_at_risk", {}).get("end", "").startswith("cohort_end"):
        return (
            "The effect while on treatment, as in a per-protocol analysis.",
            "It supposes that people did not stop treatment for reasons that bear on the outcome.",
        )
    return (
        "The effect of starting treatment, as in an intention-to-treat analysis.",
        "Time at risk went on whether or not exposure did.",
    )
