"""The commands on risk models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ohdsi_lite
from ohdsi_lite.cli.options import AsJson
from ohdsi_lite.cli.output import say_result, warn
from ohdsi_lite.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def _column(text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="COLUMN", help=text)


Report = Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report.")]
Tables = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Write every measure and curve as CSV files.")
]
TwoMeans = Annotated[
    str | None,
    typer.Option(
        metavar="death|event",
        help="For events coded only 1 and 2: 2 is a competing death, or as in R the event.",
    ),
]
CensoringOn = Annotated[
    list[str] | None,
    _column("Loss to follow-up may depend on this column, known at the start. Repeat for more."),
]
Threshold = Annotated[
    float | None,
    typer.Option(metavar="P", help="The risk from which one would treat, such as 0.2."),
]
Seed = Annotated[int, typer.Option(metavar="N", help="Seeds every random draw.")]
Risks = Annotated[Path, typer.Argument(metavar="FILE", help="A table with time, event and risk.")]
Risk = Annotated[str | None, _column("The column of risks.  [default: risk]")]
Horizon = Annotated[
    float | None, typer.Option(metavar="H", help="The time that the risks are for.")
]
ModelFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Score the people with this saved or typed-in model."),
]
SecondModel = Annotated[Path | None, typer.Option(metavar="FILE", help="Compare with this model.")]
Binary = Annotated[bool, typer.Option("--binary", help="Ignore the times.")]
Time = Annotated[str, _column("The column of times.")]
TimeUnit = Annotated[
    str | None,
    typer.Option(
        metavar="days|weeks|months|years",
        help="The unit of the times and the horizon.  [default: the header's, or the model's]",
    ),
]
Event = Annotated[str, _column("The column of events.")]


def develop(
    context: typer.Context,
    plan: Annotated[Path, typer.Argument(metavar="MODEL.toml", help="The model to fit.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A row for each person.")],
    out: Annotated[Path, typer.Option(metavar="MODEL.json", help="Where to save the model.")],
    threshold: Threshold = None,
    two_means: TwoMeans = None,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Refits that correct for optimism.")
    ] = 200,
    seed: Seed = 0,
    report: Report = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Fit a Cox risk model, check its form, and correct its performance for optimism.

    The table has a column for each predictor, and `time` and `event` as for `validate`. The
    performance on these same people is called apparent, as in the key apparent_useful_thresholds of
    --json.

    Example: ohdsi-lite develop model.toml people.csv --out model.json --report model.html
    """
    from ohdsi_lite.io.writing import keep_apart

    keep_apart([plan, data], [out, report])
    if out.suffix.lower() == ".toml":
        raise InputError(f"The model is saved as JSON. Name it {out.with_suffix('.json')}.")
    development = ohdsi_lite.develop(**_given(context))
    development.model.save(out)
    apparent = {f"apparent_{name}": rows for name, rows in development.apparent.tables().items()}
    _write_tables(development.tables() | apparent, tables, data)
    record = {"model": str(out.resolve())} | development.as_record()
    say_result(development, record, as_json, Model=out, Report=report)


def validate(
    context: typer.Context,
    data: Risks,
    horizon: Horizon = None,
    threshold: Threshold = None,
    risk: Risk = None,
    model: ModelFile = None,
    compare_risk: Annotated[str | None, _column("Compare with this column of risks.")] = None,
    compare_model: SecondModel = None,
    time: Time = "time",
    time_unit: TimeUnit = None,
    event: Event = "event",
    two_means: TwoMeans = None,
    censoring_on: CensoringOn = None,
    binary: Binary = False,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Resample for the limits of IPA, ICI, E50 and E90.")
    ] = 0,
    seed: Seed = 0,
    report: Report = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Say whether predicted risks hold: calibration, discrimination and net benefit.

    The columns are `time` (or follow_up, follow_up_time, survival_time), `event` (or `outcome`,
    `status`) and `risk` (or predicted_risk, `prediction`). An event is 1, censoring 0 and a
    competing death 2. PatientLevelPrediction's `survivalTime`, `outcomeCount` and `value` are read
    too, for one `evaluationType` at a time. A file without times has a binary outcome, and needs no
    horizon.

    --json gives harrell_c, uno_c, `auc`, oe_ratio, calibration_slope, `brier`, `ipa` and
    net_benefit, each with `estimate`, `lb` and `ub`. Deaths add death_risk, unexplained losses add
    `doubt`, and a second model adds `compared` and `difference`.

    Example: ohdsi-lite validate risks.csv --horizon 5 --threshold 0.2 --report risks.html
    """
    validation = ohdsi_lite.validate(**_given(context), curves=tables is not None)
    _write_tables(validation.tables(), tables, data)
    say_result(validation, validation.as_record(), as_json, Report=report)


def thresholds(
    context: typer.Context,
    data: Risks,
    horizon: Horizon = None,
    risk: Risk = None,
    model: ModelFile = None,
    marker: Annotated[str | None, _column("Cut this column, which is no probability.")] = None,
    cox_index: Annotated[str | None, _column("Make risks of this Cox linear predictor.")] = None,
    compare: Annotated[str | None, _column("A second column of the same kind.")] = None,
    compare_model: SecondModel = None,
    rates: Annotated[
        list[float] | None,
        typer.Option(
            "--rate",
            metavar="R",
            help="Cut at this specificity, or below 0.5 this share of events missed. "
            "Once or twice.  [default: 0.9 and 0.8]",
        ),
    ] = None,
    at: Annotated[
        list[float] | None,
        typer.Option("--at", "--threshold", metavar="T", help="Cut at this value. Once or twice."),
    ] = None,
    compare_at: Annotated[
        list[float] | None, typer.Option(metavar="T", help="The same, for the second column.")
    ] = None,
    prevalence: Annotated[
        float | None,
        typer.Option(metavar="P", help="The population's share with the event during follow-up."),
    ] = None,
    recalibrate: Annotated[
        str | None,
        typer.Option(
            metavar="horizon|follow-up",
            help="First scale the hazards to the risk at the horizon, or to the count of events.",
        ),
    ] = None,
    time: Time = "time",
    time_unit: TimeUnit = None,
    event: Event = "event",
    two_means: TwoMeans = None,
    censoring_on: CensoringOn = None,
    binary: Binary = False,
    report: Report = None,
    tables: Tables = None,
    as_json: AsJson = False,
) -> None:
    """Cut risks into groups, and say whom each threshold catches and how they fare.

    The table is as for `validate`. A value at a threshold counts as high. For a sample that was
    drawn by outcome, --prevalence reweights the risks by the horizon, the net benefit and the
    expected totals; the curves, AUC and C stay those of the sample.

    --json gives the thresholds `high` and `middle`; the tables at_thresholds, key_points and
    `groups`; crude_at_thresholds and crude_key_points, which ignore censoring; log_rank_chisq,
    log_rank_df and log_rank_p; and the measures `auc`, c_index, crude_auc, oe_ratio, `ipa`,
    oe_over_time, oe_capped and crude_oe. It also has useful_thresholds, and a second model is under
    `compared`.

    Example: ohdsi-lite thresholds risks.csv --horizon 5 --report thresholds.html
    """
    result = ohdsi_lite.thresholds(**_given(context))
    _write_tables(result.tables(), tables, data)
    say_result(result, result.as_record(), as_json, Report=report)


def transport(
    context: typer.Context,
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A table: covariates, risk and outcome.")
    ],
    target: Annotated[
        Path, typer.Argument(metavar="TARGET", help="A table: the same covariates, and risk.")
    ],
    summary: Annotated[
        bool, typer.Option("--summary", help="TARGET holds summary statistics, not people.")
    ] = False,
    outcome: Annotated[str, _column("The source's outcome: 1 or 0.")] = "outcome",
    risk: Annotated[str, _column("The model's predicted risk.")] = "risk",
    model: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Score this model in place of a risk column."),
    ] = None,
    horizon: Annotated[
        float | None,
        typer.Option(metavar="H", help="The time that the risks are for, if the source has times."),
    ] = None,
    time_unit: TimeUnit = None,
    two_means: TwoMeans = None,
    censoring_on: CensoringOn = None,
    terms: Annotated[
        list[str] | None,
        typer.Option(
            "--term",
            metavar="TERM",
            help="Such as age, 'log(age)', 'age^2' or 'age*smoker'; can be repeated. "
            "Default: every covariate that the files share.",
        ),
    ] = None,
    outcome_terms: Annotated[
        list[str] | None,
        typer.Option(
            "--outcome-term", metavar="TERM", help="The outcome model's terms, if they differ."
        ),
    ] = None,
    ignore: Annotated[list[str] | None, _column("Not a covariate; can be repeated.")] = None,
    categorical: Annotated[
        list[str] | None, _column("Its numbers name categories; can be repeated.")
    ] = None,
    by: Annotated[str | None, _column("Also analyse each of its levels apart.")] = None,
    within: Annotated[
        list[str] | None, _column("Keep the target inside the source's range; can be repeated.")
    ] = None,
    weight: Annotated[
        str | None, _column("The target's survey weight. Default: survey_weight, if present.")
    ] = None,
    tailor: Annotated[
        bool,
        typer.Option("--tailor", help="Fit a model for the target, and judge it on test rows."),
    ] = False,
    impute: Annotated[
        int, typer.Option(metavar="N", help="Impute missing covariates N times.")
    ] = 0,
    complete_cases: Annotated[
        bool, typer.Option("--complete-cases", help="Drop the rows with a missing value.")
    ] = False,
    bootstrap: Annotated[
        int, typer.Option(metavar="N", help="Resamples for the intervals; 0 for none.")
    ] = 500,
    seed: Seed = 0,
    report: Report = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a risk model's Brier score and AUC in a target population without outcomes.

    The source has `risk`, `outcome` and optionally `time`. The target has `risk`, and optionally
    survey_weight, `psu` and `stratum`. With --tailor, is_test marks the test rows; otherwise a
    random quarter are. Any other column in both is a covariate, unless it is named like an id, as
    PatientID is. A term may also be log1p(dose), logit(risk) or not(treated).

    --json gives brier_iow, brier_iow_normalised, brier_outcome_model, brier_doubly_robust, auc_iow,
    auc_outcome_model, auc_doubly_robust, and the source's own brier_source and auc_source, each
    with `estimate`, `lb` and `ub`. It also has change_from_source, useful_thresholds, `headline`,
    `overlap`, `counts`, `coefficients`, `subgroups`, `generators` and `notices`. With --tailor the
    keys describe the tailored model, and the rest are in other_models.

    Example: ohdsi-lite transport cohort.csv survey.csv --report transport.html
    """
    from ohdsi_lite.io.writing import keep_apart
    from ohdsi_lite.prediction.transport.result import overlap_warning

    keep_apart([target], [report])
    given = _given(context)
    if summary:
        given["target"] = ohdsi_lite.read_summary(target)
    result = ohdsi_lite.transport(**given)
    if as_json and result.overall.overlap.reasons:
        warn(overlap_warning(result.overall.overlap))
    say_result(result, result.as_record(), as_json, Report=report)


def _given(context: typer.Context) -> dict[str, Any]:
    """A command's parameters are its public function's, by name, besides these of its own."""
    own = ("out", "summary", "tables", "as_json")
    return {name: value for name, value in context.params.items() if name not in own}


def _write_tables(tables: "dict[str, pd.DataFrame]", folder: Path | None, data: Path) -> None:
    from ohdsi_lite.io.documents import write_csv
    from ohdsi_lite.io.writing import keep_apart

    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        keep_apart([data], [folder / f"{name}.csv" for name in tables])
        for name, rows in tables.items():
            write_csv(rows, folder / f"{name}.csv")
