"""The verbs that work on a CDM without a study."""

VERBS: tuple = ()  # type: ignore[type-arg]
