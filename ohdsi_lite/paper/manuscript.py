"""Writing a manuscript's material: a folder of figures, tables, a workbook and the methods."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from ohdsi_lite.core import Status
from ohdsi_lite.errors import InputError
from ohdsi_lite.io.documents import csv_text, fill_sheet
from ohdsi_lite.io.progress import Progress, watching
from ohdsi_lite.io.settings import suggest
from ohdsi_lite.io.writing import make_private, name_beside
from ohdsi_lite.network.export.writing import masked_report
from ohdsi_lite.paper import illustrations, tables
from ohdsi_lite.paper.material import Exhibit, Material
from ohdsi_lite.paper.plots import captioned
from ohdsi_lite.report.figures import Plot
from ohdsi_lite.report.formats import counted
from ohdsi_lite.results.store import open_results
from ohdsi_lite.run.folder_page import folder_page

MAX_ESTIMATES = 200  # that are open, without those of subgroups
_MAKERS = (
    illustrations.flow_diagrams,
    tables.first_tables,
    tables.main_tables,
    tables.absolute_tables,
    illustrations.forests,
    illustrations.curves,
    illustrations.site_forests,
    tables.subgroup_tables,
    illustrations.subgroup_forests,
)
_LONGEST_NAME = 80


def write_manuscript(
    results: str | PathLike[str],
    *,
    out: str | PathLike[str],
    masked: bool = True,
    min_cell_count: int | None = None,
    targets: Sequence[str] = (),
    outcomes: Sequence[str] = (),
    analyses: Sequence[str] = (),
    progress: Progress | None = None,
) -> list[Path]:
    """Write a paper's figures as SVG, its tables as CSV and one workbook, and its methods.

    Args:
        results: The output folder of a run or of `combine`, or the results that either gave.
        out: A new or empty folder.
        masked: Use no more than the site's bundle would hold. If false, all stays at the site.
        min_cell_count: As for `export_bundle`.
        targets, outcomes, analyses: The names of those to show. By default all.
        progress: Is told of each stage. By default only a notebook shows them.

    Returns:
        The files. The first, `legends.txt`, says what each of the others is.

    Example:
        >>> write_manuscript("results", out="manuscript", analyses=["matched"])
    """
    source, folder = Path(results), Path(out)
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        # Files that are left from before could be unmasked, or of other results.
        raise InputError(f"--out {folder} is in use. Name a new folder, or remove that one.")
    with open_results(source) as stored:
        estimates, pooled = stored["estimate"], len(stored["pool_member"]) > 0
    if pooled and (min_cell_count is not None or not masked):
        raise InputError(
            f"{source} holds a network's results, which its sites have masked. Leave out "
            "--unmasked and --min-cell-count."
        )
    if min_cell_count is not None and not masked:
        raise InputError("Give --unmasked or --min-cell-count, not both.")
    chosen = _chosen(source, estimates, target=targets, outcome=outcomes, analysis=analyses)
    with watching(progress) as shown:
        with shown.stage("Reading the results"):
            own = masked and not pooled
            page = masked_report(source, min_cell_count) if own else folder_page(source)
            material = Material(page, chosen)
            exhibits = dict(_named([each for make in _MAKERS for each in make(material)]))
        if blinded := len(material.of_everyone) - len(material.shown):
            shown.warn(f"Nothing is shown of {counted(blinded, 'blinded estimate')}.")
        files = {
            "legends.txt": _text(_legends(material, exhibits)),
            "methods.txt": _text(page.methods()),
            "tables.xlsx": _workbook(material, exhibits),
        }
        with shown.stage("Drawing the figures"):
            for name, each in exhibits.items():
                files |= _files(name, each)
    _write(folder, files, shared=material.masked)
    return [folder / name for name in files]


def _chosen(source: Path, estimates: pd.DataFrame, **wanted: Sequence[str]) -> set[tuple[str, str]]:
    """Analyses with question ids."""
    rows = asked = estimates[estimates.verdict.notna()]
    if asked.empty:
        raise InputError(f"{source} has no question about an effect, and so no such material.")
    for column, given in wanted.items():
        names, known = [given] if isinstance(given, str) else given, list(asked[column].unique())
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"--{column}: there is no {n!r}. {suggest(n, known)}" for n in unknown)
        rows = rows[rows[column].isin(names or known)]
    if rows.empty:
        raise InputError("No question has that --target, --outcome and --analysis together.")
    opened = rows[(rows.status != Status.BLINDED) & rows.subgroup.isna()]
    if (n := len(opened.groupby(["analysis", "question_id"]))) > MAX_ESTIMATES:
        raise InputError(
            f"{source} has {n:,} open estimates, and a manuscript takes at most {MAX_ESTIMATES}. "
            "Choose among them with --target, --outcome or --analysis."
        )
    return set(zip(rows.analysis, rows.question_id, strict=True))


def _named(exhibits: list[Exhibit]) -> Iterator[tuple[str, Exhibit]]:
    """By its kind, a number if there are several, and as much of its subject as any disk takes."""
    totals, seen = Counter(each.kind for each in exhibits), Counter[str]()
    for each in exhibits:
        seen[each.kind] += 1
        name = each.kind
        if (total := totals[each.kind]) > 1:
            about = (text for heading, text in each.subject.items() if heading != "Comparison")
            parts = (re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:30] for text in about)
            number = str(seen[each.kind]).zfill(len(str(total)))
            name = "-".join([name, number, *filter(None, parts)])
        yield name[:_LONGEST_NAME], each


def _files(name: str, exhibit: Exhibit) -> dict[str, bytes]:
    files = {}
    if exhibit.plot:
        files[f"{name}.svg"] = Plot(captioned, exhibit.plot, exhibit.title, exhibit.notes).svg()[0]
    if (table := exhibit.table) is not None:
        said = {heading.lower() for heading in table}
        about = {key: text for key, text in exhibit.subject.items() if key.lower() not in said}
        whole = pd.concat([pd.DataFrame(about, table.index), table], axis="columns")
        # Without the mark, Excel would misread minus signs and names.
        files[f"{name}.csv"] = codecs.BOM_UTF8 + csv_text(whole).encode()
    return files


def _disclosure(material: Material) -> str:
    if material.pooled:
        return "This is made from what the sites released."
    if not material.masked:
        return "NOT MASKED. Counts here can point to people, so it stays at the site."
    said = (
        "This is made from no more than the site's bundle holds, with a minimum cell count of "
        f"{material.minimum}. It may be shared once the data steward agrees. A curve or an "
        "absolute effect is missing where it would tell too much of a few people."
    )
    exact = " The site file allows exact estimates, from which a masked count can be worked out."
    return said + exact * material.exact


def _legends(material: Material, exhibits: dict[str, Exhibit]) -> Iterator[str]:
    yield f"{material.study.title}\nProtocol hash: {material.study.protocol_hash}"
    yield _disclosure(material)
    yield "methods.txt\nThe methods of the whole study, to adapt."
    yield "tables.xlsx\nEvery table, with its title and notes."
    for name, each in exhibits.items():
        kinds = [".svg"] * bool(each.plot) + [".csv"] * (each.table is not None)
        yield f"{', '.join(name + kind for kind in kinds)}\n{each.title}. {' '.join(each.notes)}"


def _text(paragraphs: Iterator[str] | list[str]) -> bytes:
    return ("\n\n".join(paragraphs) + "\n").encode()


def _workbook(material: Material, exhibits: dict[str, Exhibit]) -> bytes:
    import xlsxwriter

    # A sheet's name is short, and the kind and number are enough to find its file.
    having = {"-".join(n.split("-")[:2]): e for n, e in exhibits.items() if e.table is not None}
    listed = pd.DataFrame({"Sheet": list(having), "Title": [e.title for e in having.values()]})
    about = [f"Protocol hash: {material.study.protocol_hash}", _disclosure(material)]
    sheets = {"contents": Exhibit("", material.study.title, about, listed)} | having
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        bold = book.add_format({"bold": True})
        wrapped = {"text_wrap": True, "valign": "top"}
        looks = book.add_format(wrapped | {"bold": True, "top": 1, "bottom": 1})
        for name, each in sheets.items():
            sheet, table = book.add_worksheet(name), pd.DataFrame(each.table)
            sheet.write_string(0, 0, each.title, bold)
            fill_sheet(sheet, table, 2, looks, book.add_format(wrapped))
            for place, column in enumerate(table):
                longest = table[column].astype(str).str.len().max()
                sheet.set_column(place, place, min(max(longest + 2, 15), 60))
            for row, note in enumerate(each.notes, len(table) + 4):
                sheet.write_string(row, 0, note)
    return content.getvalue()


def _write(folder: Path, files: dict[str, bytes], *, shared: bool) -> None:
    """The folder appears whole or not at all."""
    try:
        target = folder.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with name_beside(target) as aside:
            aside.mkdir() if shared else make_private(aside)
            for name, content in files.items():
                (aside / name).write_bytes(content)
            if target.exists():
                target.rmdir()
            aside.rename(target)
    except OSError as error:
        raise InputError(f"--out {folder} cannot be written: {error.strerror}.") from None
