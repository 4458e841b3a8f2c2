"""What was asked, and of which data."""

from ohdsi_lite.results.schema.columns import COUNT, FLAG, ID, SUMMARY, TEXT, TIME, table

table(
    "study",
    title=TEXT,
    seed=ID,
    protocol=TEXT,  # the study's settings as JSON, with defaults filled in
    version=TEXT,
    written_at=TIME,
    cdm_name=TEXT,
    cdm_version=TEXT,
    vocabulary_version=TEXT,
    fingerprint=TEXT,
    persons=COUNT,
)
table("analysis", analysis=TEXT, design=TEXT, description=TEXT)
table("cohort", cohort=TEXT, concept_id=ID, description=TEXT, entries=COUNT, persons=COUNT)
table("data_finding", finding=TEXT, cdm_table=TEXT, records=COUNT, share=SUMMARY, rule=TEXT)
table("notice", message=TEXT)
table(
    "unblinding",
    unblinded_at=TIME,
    reason=TEXT,
    override=FLAG,
    unblinded_protocol_hash=TEXT,
    in_force=FLAG,  # false once the protocol or the data have changed
)
