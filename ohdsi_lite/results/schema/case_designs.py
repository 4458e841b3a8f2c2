"""The tables of the self-controlled cohort, case-control and case-crossover designs."""

from ohdsi_lite.results.schema.columns import COUNT, EFFECT_COUNT, ID, TALLY, design_table

# Users' events and person-days, by days from the start of exposure.
design_table("rate_before_exposure", first_day=ID, last_day=ID, events=COUNT, days=TALLY)
design_table("rate_after_exposure", first_day=ID, last_day=ID, events=EFFECT_COUNT, days=TALLY)
# How many were observed and exposed, by days from the case's outcome.
design_table("control_exposure", day=ID, observed=COUNT, exposed=COUNT)
design_table("case_exposure", day=ID, observed=COUNT, exposed=EFFECT_COUNT)
