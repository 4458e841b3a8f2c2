"""Read a simulated CDM with SQL, apart from the code that wrote it."""

import duckdb


def connect(folder):
    db = duckdb.connect(config={"threads": 1})
    for path in folder.glob("*.parquet"):
        db.read_parquet(str(path)).create(path.stem)
    return db


def scalar(db, query):
    return db.execute(query).fetchone()[0]
