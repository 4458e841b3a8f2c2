"""All that may leave a site. A table or column is exported only if it is listed here."""

from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.store.columns import TablePolicy

_QUESTION = "analysis exposure_id question_id"
_NAMING = (
    "analysis_id target_id comparator_id nesting_id outcome_id question_label own_settings subgroup"
)

DESIGN_POLICY = {name: each for design in DESIGNS.values() for name, each in design.exports.items()}
# The only tables whose rows about a subgroup leave: those that pooling needs.
OF_SUBGROUPS = ("estimate", "diagnostic", "likelihood_profile", "calibration", "calibration_bound")
EXPORT_POLICY = {
    "study": TablePolicy(
        "The study as it was run, with any SQL in it; the versions of the software, the CDM and "
        "the vocabulary; and the rounded number of people in the CDM.",
        as_stored="title seed protocol version written_at",
        counts="persons",
        rewritten="cdm_version vocabulary_version",
    ),
    "analysis": TablePolicy(
        "Each analysis in words. Nothing about patients.",
        as_stored="analysis design description label",
        added="label",
    ),
    "cohort": TablePolicy(
        "Each cohort's definition in words, and its rounded size.",
        as_stored="cohort concept_id description",
        counts="entries persons",
    ),
    "unblinding": TablePolicy(
        "When the study was unblinded, and whether by override. The reason given stays here.",
        as_stored="unblinded_at override unblinded_protocol_hash in_force",
    ),
    "attrition": TablePolicy(
        "The rounded number of people left after each step of choosing them.",
        as_stored=f"{_QUESTION} step description",
        counts="target_subjects comparator_subjects target_entries comparator_entries",
    ),
    **DESIGN_POLICY,
    "diagnostic": TablePolicy(
        "Each check's result. A value is given only for systematic error and, where both "
        "arms are large, for balance and equipoise.",
        as_stored=f"{_QUESTION} name threshold status",
        rewritten="value",
    ),
    "estimate": TablePolicy(
        "Rounded people and days in each arm, the events, and the ratio with its interval, for "
        "the controls and for questions that were unblinded.",
        as_stored=f"{_QUESTION} control_set target comparator nesting outcome outcome_concept_id "
        "true_rr believed_effect parent_id status verdict overridden used_for_calibration outlier "
        "log_rr se_log_rr rr ci_95_lb ci_95_ub p "
        "cal_log_rr cal_se_log_rr cal_rr cal_ci_95_lb cal_ci_95_ub cal_p "
        "cal_p_upper cal_p_lower cal_p_lb cal_p_ub cal_q protected cluster " + _NAMING,
        counts="target_subjects comparator_subjects",
        rewritten="target_outcomes comparator_outcomes target_days comparator_days reason left_out",
        added=f"cal_q protected cluster {_NAMING}",
    ),
    "likelihood_profile": TablePolicy(
        "The curve behind each estimate, which pooling needs. After unblinding, also that "
        "of a question that lacks only power.",
        as_stored=f"{_QUESTION} log_rr log_likelihood slope",
    ),
    "calibration": TablePolicy(
        "Each analysis's bias, worked out from its controls' estimates and profiles as they leave.",
        as_stored="analysis control_set method form n_negative n_by_profile n_positive "
        "largest_true_rr null_mean null_mean_lb null_mean_ub null_sd null_sd_lb null_sd_ub "
        "ease ease_lb ease_ub mean_intercept mean_slope spread_intercept spread_slope "
        "non_normality not_normal",
        rewritten="reason",
    ),
    "calibration_bound": TablePolicy(
        "Lines for the calibration plot, from the same estimates.",
        as_stored="analysis control_set se_log_rr lower lower_lb lower_ub upper upper_lb upper_ub",
    ),
    "calibration_level": TablePolicy(
        "How often the controls look significant at each level. It counts controls, not people.",
        as_stored="analysis control_set true_rr calibrated alpha n significant coverage",
    ),
    "metric": TablePolicy(
        "How well each analysis did on the controls. It counts controls, not people.",
        as_stored="analysis control_set true_rr calibrated estimable_only n auc coverage "
        "mean_precision mse type_1_error type_2_error non_estimable",
    ),
}
