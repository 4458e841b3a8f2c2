# From the top of the repository: mkdocs serve -f docs/site/mkdocs.yml
site_name: ohdsi-lite
docs_dir: ..
site_dir: ../../dist/manual
exclude_docs: |
  /site/
  /generate/
hooks: [home.py]
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # nothing is fetched from another host
  palette:
    primary: blue grey
  features: [navigation.tabs, navigation.footer, search.highlight, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-study.md
      - tutorials/dataframes.md
  - How-to guides:
      - how-to/own-cdm.md
      - how-to/strategus.md
      - how-to/write-a-study.md
      - how-to/cohorts.md
      - how-to/choose-controls.md
      - how-to/connect-a-database.md
      - how-to/large-studies.md
      - how-to/network.md
      - how-to/read-a-report.md
      - how-to/python.md
      - how-to/surveillance.md
      - how-to/compare-methods.md
      - how-to/other-estimates.md
      - how-to/risk-models.md
  - Explanation:
      - explanation/blinding.md
      - explanation/cohort-method.md
      - explanation/other-designs.md
      - explanation/calibration.md
      - explanation/pooling.md
      - explanation/privacy.md
      - explanation/risk-measures.md
      - explanation/simulations.md
      - explanation/hades.md
      - explanation/figures.md
      - explanation/architecture.md
  - Reference:
      - reference/study-file.md
      - reference/analyses.md
      - reference/diagnostics.md
      - reference/covariates.md
      - reference/site-file.md
      - reference/model-files.md
      - reference/commands.md
      - reference/python.md
      - reference/file-formats.md
      - reference/cdm.md
      - reference/limits.md
      - reference/output-folder.md
      - reference/tables.md
      - reference/exports.md
      - reference/glossary.md
