"""Put simulated files in a folder without harming anything else that is there."""

from collections.abc import Collection
from pathlib import Path

from ohdsi_lite.errors import InputError
from ohdsi_lite.io.digest import file_digest

LEDGER = ".simulated"  # a line for every file version that was ever written here


def check_folder(out: Path, names: Collection[str], editable: Collection[str]) -> list[str]:
    """Refuse a folder with others' files in the way. Returns the editable files with edits."""
    ledger = out / LEDGER
    entries = set(ledger.read_bytes().splitlines()) if ledger.exists() else set()
    ours = {entry.partition(b"  ")[2] for entry in entries}
    # Any other file among the tables would be read as part of the same CDM.
    tables = {f"cdm/{path.name}" for path in (out / "cdm").glob("[!.]*")}
    edited, faults = [], []
    if (out / "cdm").is_file():
        faults.append(f"{out / 'cdm'} is a file, where the folder of tables would go.")
    for name in sorted({*names, *tables}):
        path = out / name
        if not path.exists() or (path.is_file() and _entry(out, name) in entries):
            continue
        if name.encode() not in ours:
            faults.append(f"{path} was not written by `simulate`.")
        elif name in editable:
            edited.append(name)
        else:
            faults.append(f"{path} has changed since `simulate` wrote it.")
    if faults:
        raise InputError(f"{fault} Move it, or simulate into another folder." for fault in faults)
    return edited


def move_in(staging: Path, out: Path, names: Collection[str]) -> None:
    # The ledger comes first, so that the files of an interrupted move are still known as ours.
    with (out / LEDGER).open("ab") as ledger:
        ledger.writelines(_entry(staging, name) + b"\n" for name in names)
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(out / name)


def _entry(folder: Path, name: str) -> bytes:
    return f"{file_digest(folder / name)}  {name}".encode()
