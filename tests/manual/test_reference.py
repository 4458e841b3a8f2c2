"""The manual names what exists and all that exists, stays short, and builds as a site."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from urllib.parse import urlsplit

import pytest
from typer.main import get_command

import ohdsi_lite
from docs import generate
from ohdsi_lite.cli.main import app
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.study.schema import FILES, file_schema
from testbed.commands import parse, verbs
from testbed.servers import need
from tests.manual.pages import PAGES, ROOT, Page, commands_in
from tests.schemas import settings_in

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("manual")]

MOST_WORDS = 22_000
GENERATED = [PAGES[f"reference/{name}"] for name in generate.PAGES]
WRITTEN = [page for page in PAGES.values() if page not in GENERATED]
# Only a package, or a list that a file was read into, spells these out.
NOT_TYPED_BY_USERS = {"concept_id", "excluded", "mapped", "text", "stratum", "believed_effect"}
NOT_TYPED_BY_USERS |= {"target_name", "comparator_name", "nesting_name", "outcome_name"}


def _words_of_code(*pages):
    return {word for name in pages for word in re.findall(r"\w+", " ".join(PAGES[name].code))}


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_generated_reference_is_current(name):
    is_current = PAGES[f"reference/{name}"].text == generate.page(name)
    assert is_current, "Run: python -m docs.generate"


def test_the_reference_has_every_setting_command_public_name_and_column():
    files = ("study-file", "analyses", "site-file", "model-files")
    keys = {key for kind in FILES for key, _ in settings_in(file_schema(kind))}
    assert keys - _words_of_code(*(f"reference/{f}.md" for f in files)) <= NOT_TYPED_BY_USERS
    assert {name.replace(" ", "-") for name in verbs()} <= {*PAGES["reference/commands.md"].anchors}
    public = {name.lower() for name in ohdsi_lite.__all__} - {"__version__"}
    assert public <= {*PAGES["reference/python.md"].anchors}
    columns = {column.name for table in metadata.tables.values() for column in table.columns}
    assert columns <= _words_of_code("reference/tables.md")


def test_the_written_pages_stay_short():
    assert sum(len(page.text.split()) for page in WRITTEN) <= MOST_WORDS


def test_links_lead_to_a_file_and_a_heading():
    anchors = {page.path: page.anchors for page in PAGES.values()}
    for page in [*PAGES.values(), Page(ROOT / "CHANGELOG.md")]:
        for link in (each for each in map(urlsplit, page.links) if not each.scheme):
            path = (page.path.parent / link.path).resolve() if link.path else page.path
            assert path.exists(), (str(page), link.geturl())
            assert not link.fragment or link.fragment in anchors[path], (str(page), link.geturl())


def test_the_readme_leads_to_every_page():
    linked = {urlsplit(link).path.removeprefix("docs/") for link in PAGES["README.md"].links}
    assert PAGES.keys() - linked == {"README.md"}


def test_commands_parse():
    calls = [
        w for page in WRITTEN for block in page.blocks("sh") for w in commands_in(block.content)
    ]
    assert calls
    for words in calls:
        parse(words)


def test_options_and_files_that_are_named_exist():
    commands = [get_command(app), *verbs().values()]
    options = {name for each in commands for param in each.params for name in param.opts}
    for script in (ROOT / "benchmarks").rglob("*.py"):
        options.update(re.findall(r"--[a-z-]+", script.read_text("utf-8")))
    for code in (code for page in PAGES.values() for code in page.code):
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", code)) <= options | {"--help"}, code
        for name in re.findall(r"[\w./]+/\w+\.py\b", code):
            assert (ROOT / name).exists() or (ROOT / "ohdsi_lite" / name).exists(), name


def test_each_figure_in_a_table_names_its_benchmark():
    names = re.findall(r"\| `([\w.]+)[^`|]*` \|$", PAGES["explanation/figures.md"].text, re.M)
    assert names
    assert [name for name in names if not find_spec(f"benchmarks.{name}")] == []


def test_the_site_builds_with_a_search_of_every_page_and_loads_nothing_from_elsewhere(tmp_path):
    need(find_spec("myst_parser"), "the extra docs")
    build = [sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", tmp_path]
    built = subprocess.run(build, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    script = (tmp_path / "searchindex.js").read_text("utf-8")
    index = json.loads(script[script.index("{") : -1])
    assert {*index["filenames"]} == {name.replace("README", "index") for name in PAGES}
    assert "max_eas" in index["terms"]  # as the search stems it
    pages = "".join(path.read_text("utf-8") for path in tmp_path.rglob("*.html"))
    assert re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//[^"]*', pages) == []
