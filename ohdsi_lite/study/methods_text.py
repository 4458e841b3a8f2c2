"""A study's methods as paragraphs: what was asked, each analysis, calibration and diagnostics."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ohdsi_lite.designs import DESIGNS, words
from ohdsi_lite.designs.words import Sentences, StoredSettings
from ohdsi_lite.report.formats import counted, listing
from ohdsi_lite.report.labels import cohort_labels
from ohdsi_lite.study.subgroups import subgroup_methods
from ohdsi_lite.surveillance.settings import surveillance_methods

_SPREADS = {"sd": "standard deviation", "variance": "variance", "log-sd": "log standard deviation"}
_OCCURRENCES = {"days": [], "first": ["at a person's first record"], "all": ["at every record"]}
_FITS = {
    "integrated": "allowing for the uncertainty of that model, for a bias that related controls "
    "share, and in p-values below 0.05 for heavy tails",
    "ml": "fitted by maximum likelihood and taken as true",
}


def study_methods(protocol: StoredSettings) -> list[str]:
    return [
        " ".join(_questions(protocol)),
        *analyses(protocol),
        *subgroup_methods(protocol.get("subgroups", {})),
        control_methods(protocol),
        *surveillance_methods(protocol),
        decision_rules(protocol),
    ]


def control_methods(protocol: StoredSettings) -> str:
    if not _has_controls(protocol):
        return "The study had no negative controls, so no estimate was calibrated."
    return f"{_controls(protocol)} {calibration(**protocol['calibration'])}"


def decision_rules(protocol: StoredSettings) -> str:
    return " ".join([*_answers(protocol), *_diagnostics(protocol)])


def _questions(protocol: StoredSettings) -> Iterator[str]:
    designs = {name: DESIGNS[each["design"]] for name, each in protocol["analyses"].items()}
    alone = [name for name, design in designs.items() if not design.needs_comparator]
    labels = cohort_labels(protocol)
    for asked in (with_labels(each, labels) for each in protocol["questions"]):
        against = (
            f", against the comparator {asked['comparator']}," if "comparator" in asked else ""
        )
        among = f", with {asked['nesting']} as the nesting cohort" if "nesting" in asked else ""
        yield (
            f"We estimated the effect of the target {asked['target']}{against} on the risk of "
            f"{listing(asked['outcomes'] or ['the controls alone'])}{among}."
        )
        able = {} if against or len(alone) == len(designs) else {"analyses": alone}
        yield from question_particulars(able | dict(asked))


def with_labels(asked: StoredSettings, labels: Mapping[str, str]) -> dict[str, Any]:
    """A question with its cohorts' labels in place of their names."""
    roles = [role for role in ("target", "comparator", "nesting") if asked.get(role)]
    own = asked.get("outcome_settings") or {}
    return {
        **asked,
        **{role: labels.get(asked[role], asked[role]) for role in roles},
        "outcomes": [labels.get(name, name) for name in asked["outcomes"]],
        "outcome_settings": {labels.get(name, name): each for name, each in own.items()},
    }


def question_particulars(asked: StoredSettings) -> Iterator[str]:
    """What a question has of its own, in sentences that suit a plan as well as a report."""
    if names := asked.get("analyses"):
        yield f"This question is put to {_analyses_named(names)}."
    if least := asked.get("min_arm_size"):
        yield f"It is skipped where an arm's cohort has fewer than {least:,} people."
    if (controls := asked.get("negative_outcomes")) is not None:
        yield f"It has {counted(len(controls), 'negative control outcome')} of its own."
    for key, verb in (("exclude", "leave out"), ("include", "are limited to")):
        if concepts := asked.get(f"{key}_covariates"):
            yield (
                f"Its covariates {verb} {counted(len(concepts), 'named concept')}, beside any that "
                "the analysis names."
            )
    alike: dict[str, list[str]] = defaultdict(list)
    for outcome, own in asked.get("outcome_settings", {}).items():
        only = [f"only in {_analyses_named(own['analyses'])}"] if "analyses" in own else []
        if how := ", ".join(filter(None, [*only, words.own_settings(own)])):
            again = outcome in asked["outcomes"] and words.own_settings(own)
            alike[how + ", and calibrated on controls studied likewise" * bool(again)].append(
                outcome if outcome in asked["outcomes"] else f"the control {outcome}"
            )
    for how, outcomes in alike.items():
        verb = "are" if outcomes[1:] else "is"
        yield f"For this question, {listing(outcomes)} {verb} studied {how}."


def _analyses_named(names: Sequence[str]) -> str:
    return f"analys{'es' if names[1:] else 'is'} {listing(f'“{name}”' for name in names)}"


def analyses(protocol: StoredSettings) -> Iterator[str]:
    """The first of each design is told in full, and the others by how they differ from it."""
    firsts: dict[str, tuple[str, Sentences]] = {}
    for name, settings in protocol["analyses"].items():
        told = analysis_sentences(protocol, settings)
        first, usual = firsts.setdefault(settings["design"], (name, told))
        known_as = [settings.get("label"), f"number {settings['id']}" if "id" in settings else ""]
        also = ", ".join(filter(None, known_as))
        it = f"Analysis “{name}”" + f" ({also})" * bool(also)
        if first == name:
            yield " ".join([f"{it}.", *told.values()])
        elif changes := [said for topic, said in told.items() if said != usual[topic]]:
            yield " ".join([f"{it} was as “{first}”, except as follows.", *changes])
        else:
            yield f"{it} was described by the same methods as “{first}”."


def analysis_sentences(protocol: StoredSettings, settings: StoredSettings) -> Sentences:
    told = DESIGNS[settings["design"]].methods(settings)
    pairs = protocol.get("benchmark", {}).get("reference_set", [])
    if any(asked.get("nesting") for asked in (*protocol["questions"], *pairs)):
        told["nesting"] = (
            "Where a nesting cohort was named, we studied only people in it."
            if settings["nested"]
            else "The nesting cohort was ignored."
        )
    if "sample_size" in settings:
        told["population"] = _population(protocol, settings)
    if protocol["controls"]["positive_effect_sizes"] and (pairs or _has_controls(protocol)):
        only = "They served only to make the positive controls."
        told.setdefault("covariates", f"{words.covariates(settings['covariates'])} {only}")
    return told


def _population(protocol: StoredSettings, settings: StoredSettings) -> str:
    if not settings["sample_size"] or protocol.get("benchmark") or protocol.get("surveillance"):
        return "People who never used the target were not sampled."
    return (
        "Where the data held many more, we studied the target's users and a random sample of the "
        f"population: at least {settings['sample_size']:,} people, and "
        f"{settings['sample_per_user']:,} for each user."
    )


def _has_controls(protocol: StoredSettings) -> bool:
    return any(_negative_controls(protocol).values())


def _negative_controls(protocol: StoredSettings) -> dict[str, int]:
    controls = protocol["controls"]
    lists = (each.get("negative_outcomes", ()) for each in (controls, *protocol["questions"]))
    return {"outcome": len(set().union(*lists)), "exposure": len(controls["negative_exposures"])}


def _controls(protocol: StoredSettings) -> str:
    controls = protocol["controls"]
    named = [
        counted(count, f"negative control {kind}")
        for kind, count in _negative_controls(protocol).items()
        if count
    ]
    said = f"The protocol named {listing(named)}, estimated in the same way as the questions."
    if len(named) == 2:
        used = protocol["calibration"].get("controls", "outcomes")
        said += f" The questions were calibrated on the control {used}."
    if controls.get("overlapping") == "as_outcome":
        said += " Any that shared concepts with an outcome was studied as an outcome instead."
    counting = [
        *["without descendants"] * (not controls.get("descendants", True)),
        *([f"in {listing(controls['tables'])} alone"] if controls.get("tables") else []),
        *_OCCURRENCES[controls.get("occurrence", "days")],
    ]
    if counting:
        said += f" Outcomes named by a concept were counted {listing(counting)}."
    plain = any("outcome" in each for each in protocol.get("cohorts", {}).values())
    sampled = " It was fitted to all cases and a weighted sample of the others."
    sampled *= plain and bool(controls["positive_effect_sizes"])
    return f"{said} {positive_controls(controls)}{sampled}"


def positive_controls(controls: StoredSettings) -> str:
    if not (sizes := controls["positive_effect_sizes"]):
        return "No positive controls were made."
    return (
        f"From each negative control with at least {controls['min_events_to_model']:,} outcomes, "
        f"{controls['min_events_to_inject']:,} of them on the target, we made positive controls "
        f"with a true ratio of {listing(f'{size:g}' for size in sizes)}, by adding outcomes during "
        "the time at risk at rates that an L1-penalised Poisson regression predicted from the "
        "baseline covariates."
    )


def calibration(method: str, error_model: str, **_: Any) -> str:
    return (
        "P-values and intervals were calibrated on a normal model of systematic error, whose mean "
        f"and {_SPREADS[error_model]} were linear in the true log ratio, {_FITS[method]}. "
        "Calibration needed five usable negative controls; with fewer than five usable positive "
        "ones, the error was taken to be the same at every effect size."
    )


def _answers(protocol: StoredSettings) -> Iterator[str]:
    yield (
        "Each population, comparator and time at risk had its own answer, from all its analyses "
        "that failed no diagnostic."
    )
    for name, settings in protocol["analyses"].items():
        if settings.get("primary"):
            yield f"Analysis “{name}” was primary, and alone gave the answer for its own."
    yield (
        "Over several answers we gave Benjamini-Hochberg q-values, taking as an answer's p the "
        "highest calibrated p of the analyses that it rested on."
    )


def _power_and_error(limits: StoredSettings) -> str:
    power, error = (
        "of any finite size" if limits[key] == "inf" else f"below {limits[key]:g}"
        for key in ("max_mdrr", "max_ease")
    )
    return f"a minimum detectable ratio {power} and an expected absolute systematic error {error}"


def _diagnostics(protocol: StoredSettings) -> Iterator[str]:
    common = _power_and_error(protocol["diagnostics"])
    yield f"To pass its diagnostics, an analysis needed {common}."
    users: dict[str, list[str]] = defaultdict(list)
    for name, settings in protocol["analyses"].items():
        limits = settings.get("diagnostics", protocol["diagnostics"])
        if (own := _power_and_error(limits)) != common:
            yield f"In their place, analysis “{name}” needed {own}."
        needs = DESIGNS[settings["design"]].checks(settings, limits)
        users["; ".join(needs)].append(f"“{name}”")
    for needed, names in users.items():
        who = "It" if len(users) == 1 else f"Analys{'es' if names[1:] else 'is'} {listing(names)}"
        yield f"{who} also needed {needed}."
    yield (
        "A diagnostic that could not be evaluated did not count as passed. One with too little "
        "data to fail was reported as inconclusive, and kept no analysis blinded."
    )
    given = protocol.get("pooling", {})
    words = {"max_i2": "I\N{SUPERSCRIPT TWO}", "max_tau": "tau"}
    if needs := [f"{name} was below {given[key]:g}" for key, name in words.items() if key in given]:
        yield f"A pool of sites was shown only if {listing(needs)}."


def blinding(protocol: StoredSettings, unblindings: Sequence[Any]) -> str:
    """What really happened, from rows of `unblinding`."""
    in_force = [record for record in unblindings if record.in_force]
    if not protocol["blind"]:
        said = "The study was not blinded, and effects were estimated whatever the diagnostics."
    elif not in_force:
        said = "The study is still blinded: no effect of interest has been estimated."
    elif any(record.override for record in in_force):
        said = (
            "Effects of interest were not computed until the diagnostics were known, and were "
            "then estimated for every analysis, including any that did not pass."
        )
    else:
        said = (
            "Effects of interest were not computed until the diagnostics were known, and then "
            "only for the analyses that failed none."
        )
    if len(in_force) < len(unblindings):
        said += " Results had been unblinded under an earlier protocol or version of the data."
    return said
