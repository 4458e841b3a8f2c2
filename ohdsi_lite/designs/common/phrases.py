"""Wording for the settings that several designs have."""

from ohdsi_lite.report.formats import counted, listing
from ohdsi_lite.study.estimands import Settings as Settings
from ohdsi_lite.study.estimands import between
from ohdsi_lite.study.estimands import window as window

Sentences = dict[str, str]  # by topic, so that two analyses can be told apart

_COVARIATES = {"scores": "comorbidity scores"}


def days(n: int) -> str:
    return counted(n, "day")


def share(value: float) -> str:
    return f"{100 * value:g}%"


def restrictions(settings: Settings, what: str) -> str:
    """`what` is the thing whose date and age are judged, such as "exposures"."""
    sex = {"male": "in males", "female": "in females"}.get(settings.get("sex", ""))
    ages = between(settings, "min_age", "max_age", "at ages", " years")
    dates = between(settings, "study_start", "study_end", "dated")
    if limits := [limit for limit in (sex, ages, dates) if limit]:
        return f"We studied only {what} {', '.join(limits)}."
    return "There was no restriction on age, sex or date."


def washout(n: int, before: str) -> str:
    if not n:
        return f"No observation was required before {before}."
    return f"People needed {days(n)} of continuous observation before {before}."


def counting(settings: Settings) -> str:
    return f"We used {which(settings, 'exposure')} and {which(settings, 'outcome')}."


def which(settings: Settings, what: str) -> str:
    return f"each person's first {what}" if settings[f"first_{what}_only"] else f"all {what}s"


def covariates(settings: Settings) -> str:
    groups = listing(_COVARIATES.get(group, group) for group in settings["include"])
    left_out = ["the study's exposures"]
    if concepts := settings["exclude"]:
        left_out.append(f"{counted(len(concepts), 'named concept')} with any descendants")
    if ids := settings["exclude_ids"]:
        left_out.append(counted(len(ids), "named covariate"))
    return (
        f"Baseline covariates covered {groups}, with look-back windows of "
        f"{settings['long_term_days']:,} and {days(settings['short_term_days'])}, and left out "
        f"{listing(left_out)}."
    )


def ratio_within(what: str, limit: float) -> str:
    return f"a 95% interval for {what} that reached the range {1 / limit:.2g} to {limit:g}"
