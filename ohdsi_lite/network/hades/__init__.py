"""The results that HADES writes: their data model, and reading them as bundles."""
