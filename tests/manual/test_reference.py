"""The manual names what exists, and all that exists."""

import json
import re
from urllib.parse import urlsplit

import pytest
from typer.main import get_command

import ohdsi_lite
from ohdsi_lite.cli.main import app
from ohdsi_lite.designs import DESIGNS
from ohdsi_lite.results.schema import metadata
from ohdsi_lite.store.columns import Discloses
from ohdsi_lite.study.schema import FILES, file_schema
from testbed.commands import parse, verbs
from tests.manual.pages import PAGES, ROOT, commands_in
from tests.schemas import settings_in

pytestmark = pytest.mark.slow

every_page = pytest.mark.parametrize("page", PAGES.values(), ids=str)
# Only a package, or a list that a file was read into, spells these out.
NOT_TYPED_BY_USERS = {"sets", "excluded", "descendants", "mapped", "text"}
NOT_TYPED_BY_USERS |= {"comparator_name", "nesting_name", "specification"}


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for link in map(urlsplit, page.links):
        if not link.scheme:
            path = page.path.parent / link.path if link.path else page.path
            assert path.exists(), link.geturl()
            assert not link.fragment or link.fragment in PAGES[path.name].anchors, link.geturl()


def test_the_readme_leads_to_every_page():
    linked = {urlsplit(link).path.removeprefix("docs/") for link in PAGES["README.md"].links}
    assert PAGES.keys() - linked == {"README.md"}


@every_page
def test_commands_parse(page):
    for block in page.blocks("sh"):
        for words in commands_in(block.content):
            parse(words)


@every_page
def test_options_and_files_that_are_named_exist(page):
    commands = [get_command(app), *verbs().values()]
    options = {name for each in commands for param in each.params for name in param.opts}
    for script in (ROOT / "benchmarks").rglob("*.py"):
        options.update(re.findall(r"--[a-z-]+", script.read_text("utf-8")))
    for code in page.code:
        assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", code)) <= options | {"--help"}, code
        for name in re.findall(r"[\w./]+/\w+\.py\b", code):
            assert (ROOT / name).exists() or (ROOT / "ohdsi_lite" / name).exists(), name


def test_every_command_is_listed():
    rows = re.findall(r"^\| `([a-z ]+?)(?: [A-Z\[].*?)?` \|", PAGES["commands.md"].text, re.M)
    assert sorted(rows) == sorted(verbs())


def test_every_public_name_is_explained():
    words = set(re.findall(r"\w+", PAGES["python.md"].text))
    assert set(ohdsi_lite.__all__) - words == {"__version__"}


def test_every_setting_is_named():
    words = set(re.findall(r"\w+", " ".join(c for page in PAGES.values() for c in page.code)))
    for block in (block for page in PAGES.values() for block in page.blocks("toml")):
        words.update(re.findall(r"\w+", block.content))
    keys = {key for kind in FILES for key, _ in settings_in(file_schema(kind))}
    assert keys - words - NOT_TYPED_BY_USERS == set()


@pytest.mark.parametrize("design", DESIGNS)
def test_a_design_s_page_states_its_defaults_rightly(design):
    defaults = DESIGNS[design].settings(design=design).model_dump()
    text = PAGES[f"{design.replace('_', '-')}.md"].text
    plain = r'[\d.]+|true|false|"\w+"|\[.*?\]'
    stated = re.findall(rf"^\| `(\w+)` \| `?({plain})`? \|", text, re.M)
    stated += re.findall(rf"\| `(max_\w+) = ({plain})` \|", text)
    stated = {key: json.loads(value) for key, value in stated if key in defaults}
    assert len(stated) >= 2
    assert stated == {key: defaults[key] for key in stated}


def test_every_table_has_its_columns_and_those_that_hint_at_an_effect_are_bold():
    text = PAGES["tables.md"].text
    own_section = text.split("### `estimate` †")[1].split("###")[0]
    rows = re.findall(r"^\| (`[^|]*)\|([^|\n]*\|[^|\n]*)\|$", text, re.M)
    rows.append(("`estimate` †", "".join(re.findall(r"^\|[^|]*", own_section, re.M))))
    listed = {}
    for names, about in rows:
        columns = {"site", "protocol_hash", *re.findall(r"`(\w+)`", about)}
        columns |= {"analysis", "exposure_id", "question_id"} if "†" in names else set()
        bold = set(re.findall(r"\*\*`(\w+)`\*\*", about))
        listed |= dict.fromkeys(re.findall(r"`(\w+)`", names), (columns, bold))
    assert listed == {
        name: (
            set(table.columns.keys()),
            {c.name for c in table.columns if c.info["discloses"] is Discloses.EFFECT},
        )
        for name, table in metadata.tables.items()
    }
