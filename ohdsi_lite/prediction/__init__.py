"""Risk models: `model` is one, `people` and `outcomes` read the table that it is judged on.

`develop`, `validate`, `thresholds` and `transport` each hold the public function in the file of
that name, and its report in `view`. `on_cdm` validates a study's models on its cohorts.
"""
