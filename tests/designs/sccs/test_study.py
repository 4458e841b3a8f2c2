"""A whole study of case series on the simulated CDM."""

import math
import shutil

import pytest

import ohdsi_lite
from ohdsi_lite.store.results import read_store

ANALYSES = """
[analyses.series]
design = "sccs"
further_windows = { "<b>after</b>" = { start = "cohort_end + 1", end = "cohort_end + 30" } }

[analyses.adjusted]
same_as = "series"
first_outcome_only = false
splines = []
other_exposures = true
event_dependent_observation = true
"""
