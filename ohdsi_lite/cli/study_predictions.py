"""A run's or a network's risk models, for people and as JSON."""

from pathlib import Path
from typing import Any

from ohdsi_lite.cli.output import say, say_table
from ohdsi_lite.cli.risk_output import say_validation
from ohdsi_lite.prediction.validate.view import in_study
from ohdsi_lite.report.lookup import Lookup
from ohdsi_lite.results.reading import open_results
from ohdsi_lite.store.tables import records


def prediction_records(out: Path) -> list[dict[str, Any]]:
    """One for each model and site. A network's pooled ones come first."""
    with open_results(out) as results:
        rows = Lookup(results)
        pools = rows("pooled_prediction").drop_duplicates("prediction")
        found = [(r, "pooled_prediction") for r in records(pools[["site", "prediction"]])]
        found += [(r, "prediction_metric") for r in records(rows("prediction"))]
        for record, table in found:
            own = rows(table, site=record["site"], prediction=record["prediction"])
            figures = records(own.drop(columns=["site", "protocol_hash", "prediction"]))
            record["measures"] = {each.pop("metric"): each for each in figures}
    return [record for record, _ in found]


def say_predictions(out: Path) -> None:
    with open_results(out) as results:
        rows = Lookup(results)
        pools = in_study.pooled_predictions(rows)
        for pool in pools:
            say(f"{pool.about.prediction}: {pool.about.model}, pooled")
            say_table(
                [h.replace("²", "2") for h in in_study.POOLED_HEADERS], pool.lines(), indent="  "
            )
            say()
        for each in [] if pools else in_study.stored_predictions(rows):
            about = each.about
            counts = f"{about.people:,} people, {about.events:,} events by the horizon"
            say(f"{about.prediction}: {counts}")
            if validation := each.validation:
                say_validation(validation)
            else:
                say(f"  {about.reason}")
            say()
