"""ATLAS (Circe) cohort definitions. Only `compiler` knows the library."""
