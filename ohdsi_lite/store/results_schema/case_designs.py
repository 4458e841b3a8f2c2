"""Tables of the self-controlled cohort, case-control and case-crossover designs."""
