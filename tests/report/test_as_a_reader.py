"""A reviewer's way from each answer to its evidence, in every kind of report and both browsers.

Each page is opened once in each browser, with everything unfolded, and all its tests share it.
"""

import csv
import io
import re
from types import SimpleNamespace

import pandas as pd
import pytest

import ohdsi_lite
from tests.report import readers
from tests.report.examples import DRUGS, KINDS, LONG, NETWORK, OUTCOMES, SCRIPT

pytestmark = pytest.mark.xdist_group("browser")

PHONE, LAPTOP = 360, 1280
BROWSERS = ("chromium", "firefox")
STUDIES = ("study", "masked", "blinded", "subgroups")
WITH_CONTROLS = (*STUDIES, "calibration", "network")
WITH_CURVES = ("validation", "development", "thresholds", "transport", "risk_study")
RISK_MODELS = (*WITH_CURVES, "risk_masked", "risk_network")
NUMBER = r"|-?(\d+(\.\d+)?(e[+-]?\d+)?|Inf)"


@pytest.fixture(scope="module", params=BROWSERS)
def reader(request, browser, tmp_path_factory):
    if request.param == "chromium":
        yield readers.Chromium(browser.new_page())
    else:
        with readers.firefox(tmp_path_factory.mktemp("firefox")) as firefox:
            yield firefox


@pytest.fixture(scope="module", params=KINDS)
def page(request, reader, examples):
    reader.resize(LAPTOP)
    reader.open(examples / f"{request.param}.html")
    reader.run("""
        all("details").forEach((each) => (each.open = true));
        await until(() => all("[data-packed]").every((part) => part.firstChild));
    """)
    does = {name: getattr(reader, name) for name in ("run", "resize", "click", "point_at", "press")}
    return SimpleNamespace(kind=request.param, **does)


def tables_of(files):
    return [list(csv.reader(io.StringIO(each.removeprefix("\ufeff")))) for each in files]


def test_every_reason_leads_to_its_evidence_and_the_contents_show_each_failure(page):
    found = page.run("""
        const target = (link) => document.getElementById(link.hash.slice(1));
        const failed = all(".scroll[data-name$=diagnostics] tr[id]:has(.badge.fail) > th");
        const links = all("nav a.failed, :is(.verdict, tr.aside) li a");
        return {
            lost: all("a[href^='#']").filter((link) => !target(link)).map((link) => link.hash),
            bare: all(":is(.verdict, tr.aside) li:not(:has(a))").map(words)
                .filter((text) => /(fails on|lacks a check of) /.test(text)),
            failed: failed.map((cell) => cell.firstChild.textContent.toLowerCase()),
            contents: all("nav a.failed").map(words).join(),
            leads: links.map((link) => [words(link), words(target(link)).toLowerCase()]),
        };
    """)
    assert found["lost"] == found["bare"] == []
    assert all(label in found["contents"].lower() for label in found["failed"])
    if page.kind in (*STUDIES, "overview"):
        checks = [
            (re.sub(r"^✕ | \(.*", "", said), shown)
            for said, shown in found["leads"]
            if not re.match(r"“|✕ \d|the controls", said)
        ]
        assert checks
        assert [said for said, shown in checks if said not in shown] == []
    if page.kind in ("study", "blinded", "subgroups"):
        place = page.run("""
            const link = all(".verdict li a").find((each) => words(each) === "covariate balance");
            link.scrollIntoView();
            return middle(link);
        """)
        page.click(*place)
        name, top = page.run("""
            await until(() => document.querySelector("figure:target"));
            const figure = document.querySelector("figure:target");
            return [figure.dataset.name, figure.getBoundingClientRect().top];
        """)
        assert name == "crude/balance"
        assert 0 <= top < 100


def test_points_name_themselves_and_controls_can_be_filtered_sorted_and_found(page):
    tips = page.run("""
        return all(".picture[tabindex]").map((picture) => {
            picture.dispatchEvent(new KeyboardEvent("keydown", { key: "Home" }));
            return words(picture.querySelector(".tip"));
        });
    """)
    assert all(re.search(r"\d", tip) and not re.search(r"\bnan\b", tip) for tip in tips)
    if page.kind not in WITH_CONTROLS:
        return
    find = """
        const holder = document.querySelector(".scroll.boxed[data-name$=controls]");
        const plot = document.querySelector(
            `figure[data-scope="${holder.dataset.scope}"][data-name$=calibration]`);
        const shown = () => all("tbody tr:not([hidden])", holder);
    """
    columns = page.run(
        find
        + """
        const kind = holder.previousElementSibling.querySelector("select");
        kind.value = "Negative";
        kind.dispatchEvent(new Event("input", { bubbles: true }));
        const found = {};
        for (const name of ["True ratio", "Bias", "p"]) {
            const button = all(".sort", holder).find((each) => words(each) === name);
            button.click();
            const cells = shown().map((row) => row.cells[button.parentNode.cellIndex]);
            found[name] = cells.map((cell) => cell.dataset.value ?? words(cell));
        }
        plot.scrollIntoView();
        return found;
        """
    )
    assert set(columns["True ratio"]) == {"1"}
    for name in ("Bias", "p"):
        values = [float(each) for each in columns[name] if each != "\N{EN DASH}"]
        assert values == sorted(values) != values[::-1]

    name, place = page.run(find + "return [words(all('b', shown()[0])[0]), middle(shown()[0])];")
    page.point_at(*place)
    state = find + "return [words(all('.tip', plot)[0]), all('tr.lit b', holder).map(words)];"
    assert page.run(state)[0].startswith(f"{name}: ")
    ring = page.run(find + "return middle(plot.querySelector('.ring'));")
    page.point_at(5, 5)
    assert page.run(state) == ["", []]
    page.point_at(*ring)
    tip, lit = page.run(state)
    assert (tip.startswith(f"{name}: "), lit) == (True, [name])
    page.point_at(5, 5)

    page.run(find + "plot.querySelector('.picture').focus();")
    named = []
    for key in ("Home", "ArrowRight"):
        page.press(key)
        named.append(page.run(state)[0])
    assert all(named)
    assert named[0] != named[1]


def test_a_figure_says_what_it_shows_and_no_text_of_it_is_cut(page):
    figures = page.run("""
        const sheet = document.body.appendChild(document.createElement("div"));
        const shadow = sheet.attachShadow({ mode: "open" });
        const found = all("figure").map((figure) => {
            shadow.innerHTML = svgOf(figure.querySelector("img"));
            const edge = shadow.querySelector("svg").getBoundingClientRect();
            const outside = (text) => {
                const box = text.getBoundingClientRect();
                return box.left < edge.left - 1 || box.right > edge.right + 1
                    || box.top < edge.top - 1 || box.bottom > edge.bottom + 1;
            };
            const texts = all("text", shadow);
            const highest = texts.reduce((a, b) =>
                b.getBoundingClientRect().top < a.getBoundingClientRect().top ? b : a);
            return {
                name: figure.dataset.name,
                title: getComputedStyle(highest).fontWeight === "700" ? words(highest) : "",
                text: texts.map(words).join(" "),
                cut: texts.filter((text) => outside(text) || words(text).includes("…")).map(words),
            };
        });
        sheet.remove();
        return found;
    """)
    assert {each["name"]: each["cut"] for each in figures if each["cut"]} == {}
    assert all(each["title"] for each in figures)
    if page.kind in STUDIES:
        assert figures
        for each in figures:
            text, scope = each["text"].replace(" ", ""), each["name"].split("/")[:-1]
            assert "Target:" in text
            named = [part for part in scope if not re.fullmatch(r"subgroups|Q\d", part)]
            assert all(part.replace(" ", "") in text for part in named)


def test_a_download_says_what_it_is_about_and_has_numbers_in_its_number_columns(page):
    title, files, numeric, names = page.run("""
        const holders = all(".scroll");
        const label = (cell) => (cell.querySelector(".sort") ?? cell.firstChild)?.textContent;
        const name = (holder) => (cell) =>
            (all("thead tr", holder).length > 1 && cell.rowSpan === 1 ? ", " : "") + label(cell);
        return [
            words(document.querySelector("h1")),
            await saved(holders.map((each) => each.nextElementSibling.querySelector(".download"))),
            holders.map((each) => all("thead th:is(.n, .figures)", each).map(name(each))),
            holders.map((each) => each.dataset.name),
        ];
    """)
    for (header, *rows), headings, name in zip(tables_of(files), numeric, names, strict=True):
        assert header[0] == "Report"
        assert {row[0].removeprefix("'") for row in rows} <= {title}
        assert not [each for each in header if re.search(r"\((second|other)", each)], name
        starts = "|".join(".*" * (each[0] == ",") + re.escape(each.strip()) for each in headings)
        for place, heading in enumerate(header):
            wordy = re.search(r"(note|status|unit|name)\)$", heading)
            if starts and re.fullmatch(rf"({starts})(,.*| \(.*)?", heading) and not wordy:
                assert all(re.fullmatch(NUMBER, row[place]) for row in rows), (name, heading)
        if page.kind in STUDIES and re.search("angioedema|face swelling", name):
            assert {"Outcome", "Analysis", "Target"} <= {h.split(" (")[0] for h in header}, name


def test_one_file_has_every_estimate(page, examples):
    files = page.run("return saved(all('a.packed'));")
    assert files or page.kind not in (*STUDIES, "overview", "calibration", "network")
    if page.kind in ("study", "blinded", "subgroups", "overview"):
        found = pd.read_csv(io.StringIO(files[0].removeprefix("\ufeff")))
        stored = ohdsi_lite.read_results(examples / page.kind)
        stored = stored[stored.verdict.notna() | (page.kind != "overview")]
        assert len(found) == len(stored)
        for column in ("rr", "cal_ci_95_lb", "cal_p", "target_outcomes"):
            expected = sorted(stored[column].dropna().astype(float))
            assert sorted(found[column].dropna()) == pytest.approx(expected, rel=1e-4)
    if page.kind == "masked":
        found = pd.read_csv(io.StringIO(files[0].removeprefix("\ufeff")))
        assert not (found.filter(like="_subjects") % 50).any(axis=None)
        assert not (found.filter(like="_outcomes") < 50).any(axis=None)
        assert found.masked.str.contains("_outcomes below 50").any()


def test_answers_stand_side_by_side_with_their_intervals(page):
    answers, drawn, rows = page.run("""
        const forests = all("figure[data-name^=answers] img");
        return [
            all("#answers .verdict:has(aside td b)[id]").map((card) => card.id),
            forests.flatMap((image) => JSON.parse(image.dataset.points).map((point) => point[3])),
            all(".scroll[data-name=answers] tbody tr").map((row) =>
                [all("td.n", row).map(words).join(" "), !!row.querySelector(".bar[style]")]),
        ];
    """)
    if len(answers) > 1:
        assert set(drawn) == set(answers)
    assert page.kind not in ("study", "network") or len(answers) > 1
    if page.kind == "overview":
        assert len(rows) == len(OUTCOMES) * len(DRUGS) * (len(DRUGS) - 1) / 2
        assert all(re.match(r"[\d.]+ \([\d.]+ to [\d.]+\)", text) and bar for text, bar in rows)


def test_a_risk_model_opens_with_the_thresholds_at_which_acting_on_it_helps(page):
    if page.kind not in RISK_MODELS:
        return
    first, whole, target, rows = page.run("""
        const card = document.querySelector(".verdict");
        const link = all("a", card).find((each) => /^acting on the model$/i.test(words(each)));
        const table = document.querySelector(".scroll[data-name$=thresholds]");
        return [
            all(":scope > div > p", card).slice(0, 2).map(words).join(" "),
            all("header p, main p, main h2, main h3, main th").map(words).join(" "),
            link ? words(document.getElementById(link.hash.slice(1))) : "",
            table ? all("tbody tr", table).map((row) => [...row.cells].slice(0, 2).map(words)) : [],
        ];
    """)
    assert "both treating everyone and treating nobody" in first
    assert not re.search(r"[Bb]y time \d|heart_attack", whole)
    if page.kind.startswith("risk_"):
        assert re.search(r"of 1,500 people \(\d+%\) were left out.*a value of pressure", first)
        assert "within 5 years" in whole or "(5 years)" in whole
    if page.kind == "transport":
        assert re.search(r"In the source, the Brier score is .* In the target, the AUC", first)
    elif page.kind in WITH_CURVES:
        assert target.startswith("When acting on it helps")
        said = re.search(r"at thresholds of risk (.*?), with 95% confidence", first)[1]
        ends = [
            [float(end) for end in re.findall(r"[\d.]+", each)] for each in re.split(",|and", said)
        ]
        assert {answer for _, answer in rows} > {"yes"}
        for threshold, answer in rows:
            inside = any(own[0] <= float(threshold[:-1]) <= own[-1] for own in ends if own)
            assert inside == (answer == "yes")
        tip = page.run("""
            const row = document.querySelector(".scroll[data-name$=thresholds] tbody tr");
            row.dispatchEvent(new Event("pointerover", { bubbles: true }));
            return words(document.querySelector("figure[data-name$=decisions] .tip"));
        """)
        assert f"at a threshold of {rows[0][0]}: net benefit" in tip
    if page.kind == "thresholds":
        ratios = page.run("""
            const rows = all(".scroll[data-name=key_points] tbody tr");
            return rows.map((row) => [...row.cells].slice(0, 3).map(words));
        """)
        [(name, _, highest)] = [row for row in ratios if row[0].startswith("Highest relative")]
        reach = float(re.fullmatch(r".* at thresholds up to (.+)%", name)[1])
        within = [rr for _, at, rr in ratios if float(at[:-1]) <= reach and rr[0].isdigit()]
        assert max(within, key=lambda rr: float(rr.split()[0])) == highest


def test_a_network_says_whether_its_sites_agree_what_each_failed_and_its_events(page):
    if page.kind in ("meta", "risk_network"):
        said = page.run("return words(document.querySelector('.verdict'));")
        assert f"Do the sites agree? {'No' if page.kind == 'meta' else 'Cannot tell'}." in said
    if page.kind not in ("network", "network_overview"):
        return
    lead, cautions, tables = page.run("""
        const left = all("li a").filter((link) => /is left out/.test(words(link.parentNode)));
        return [
            words(document.querySelector("#agreement .lead")),
            left.map((link) => [words(link), words(document.getElementById(link.hash.slice(1)))]),
            all(".scroll[data-name$=events]").map((holder) => [
                JSON.parse(holder.dataset.about).Outcome,
                all("tbody tr", holder).map((row) => [...row.cells].map(words)),
            ]),
        ];
    """)
    each = "1 answer" if page.kind == "network" else "3 answers"
    assert lead == f"No for {each}. Cannot tell for {each}. Yes for {each}."
    shown = [row for link, row in cautions if link == "covariate balance for this outcome"]
    assert len(shown) == len(tables) == int(each[0]) * 3
    assert all(row.startswith("Unbalanced") and "fail" in row.lower() for row in shown)
    for outcome, rows in tables:
        cells = {site: rest for site, *rest in rows}
        assert "Fails covariate balance for this outcome" in cells["Unbalanced"][0]
        assert cells["Unbalanced"][2] == "It stays blinded, and releases no events."
        for site in (SCRIPT, LONG):
            assert cells[site][2] == "{:,} / {:,}".format(*NETWORK[site][outcome])
    if page.kind == "network":
        answers = page.run("return all('.verdict aside p:has(.badge)').map(words);")
        assert answers == [f"Do the sites agree? {it}" for it in ("No", "Yes", "Cannot tell")]
    else:
        listed = page.run("""
            HTMLElement.prototype.click.call(all("#agreement .lead a")[0]);
            const rows = all("#every-answer tbody tr:not([hidden])");
            return rows.map((row) => words(row.cells[0]));
        """)
        assert listed == [SCRIPT] * 3


def test_sentences_are_in_the_readers_words(page):
    sentences, findings = page.run("""
        return [
            all("header p, main p, main li, h3, summary").map(words).join(" "),
            all("[data-name=data_findings] tbody tr").map((row) => [...row.cells].map(words)),
        ];
    """)
    assert not re.search("analysed local|Underpowered|face_swelling|with_asthma", sentences)
    assert all(records == "0" for what, _, records, *_ in findings if what.startswith("Empty"))
    if page.kind == "blinded":
        assert "the risk of face swelling?" in sentences
        assert "say nothing of your own questions' power" in sentences
        assert any(what.startswith("Empty") for what, *_ in findings)
    if page.kind == "masked":
        assert "We analysed one site's database" in sentences


def test_a_phone_shows_every_value_and_legible_figures(page):
    page.resize(PHONE)
    found = page.run("""
        await until(() => innerWidth < 600);
        await settled();
        const least = (image) => {
            const svg = svgOf(image), points = Number(svg.match(/viewBox="0 0 ([\\d.]+)/)[1]);
            const sizes = [...svg.matchAll(/font(?:-size)?:[^;"]*?([\\d.]+)px/g)].map((m) => +m[1]);
            return (Math.min(...sizes) * image.getBoundingClientRect().width) / points;
        };
        return {
            over: document.documentElement.scrollWidth - innerWidth,
            wide: all(".scroll:not(.grid)")
                .filter((each) => each.scrollWidth > each.clientWidth + 1)
                .map((each) => each.dataset.name),
            small: all("figure").filter((each) => !(least(each.querySelector("img")) >= 9))
                .map((each) => each.dataset.name),
        };
    """)
    page.resize(LAPTOP)
    page.run("await until(() => innerWidth > 600); await settled();")
    assert found.pop("over") <= 0
    assert found == {"wide": [], "small": []}


def test_a_table_is_one_tab_stop_and_the_arrows_reach_the_rest_of_it(page):
    stops, tiny = page.run("""
        const stops = (part) => [part, ...all("*", part)].filter((each) => each.tabIndex >= 0);
        const holders = all(".scroll");
        stops(holders[0]).concat(stops(holders[0].nextElementSibling))[0].focus();
        return [
            holders.map((each) => stops(each).length + stops(each.nextElementSibling).length),
            holders.filter((each) => all("tbody tr", each).length < 6 && all(".sort", each).length)
                .length,
        ];
    """)
    assert (set(stops), tiny) == ({1}, 0)
    page.press("End")
    assert page.run("return words(document.activeElement);") == "CSV"


def test_an_overview_leads_from_its_grid_to_a_comparisons_detail(reader, examples):
    reader.resize(LAPTOP)
    reader.open(examples / "overview.html")
    listed = """
        const rows = all("#every-answer tbody tr:not([hidden])");
        return rows.map((row) => [...row.cells].slice(0, 3).map(words));
    """

    def click(selector):
        place = "const [it] = all(given[0]); it.scrollIntoView(); return middle(it);"
        reader.click(*reader.run(place, selector))

    cells = reader.run("return all('.grid tbody tr').map((row) => [...row.cells].map(words));")
    assert [row[:3] for row in cells[:2]] == [[SCRIPT, "▲4", "·"], [DRUGS[1], "▼1", "·"]]
    assert len(reader.run(listed)) == 25
    click(".more")
    assert len(reader.run(listed)) == 60
    click(".grid tbody tr:nth-child(2) td a")
    pairs = [(SCRIPT, DRUGS[1]), *((DRUGS[1], other) for other in DRUGS[2:])]
    assert reader.run(listed) == [[OUTCOMES[0], *pair] for pair in pairs]

    assert reader.run("return all('[data-packed] *').length;") == 0
    click("#every-answer tbody tr:not([hidden]) a")
    said, top, unpacked = reader.run("""
        await until(() => document.querySelector("tr:target"));
        await settled();
        const row = document.querySelector("tr:target");
        return [words(row), row.getBoundingClientRect().top, all("[data-packed] table").length];
    """)
    assert said.startswith(f"Q1 · {OUTCOMES[0]}. Higher risk with {SCRIPT}")
    assert (0 <= top < 100, unpacked) == (True, 1)
