"""The contents, layout and escaping of the HTML report."""

import html
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import mixclust_db
from mixclust_db.engine.explain.attributes import list_used_attributes
from mixclust_db.errors import MixclustError
from mixclust_db.io.model_reader import read_models
from mixclust_db.report import render
from mixclust_db.report.nouns import parse_noun
from mixclust_db.report.plot_data import Subclusters, compute_projection, estimate_histograms
from tests.helpers import create_blobs, fetch_column, fetch_records, load_table

MARKUP = "<img src=x onerror=alert(1)>$a_$"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the playwright package is not installed")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=executable)


def open_page(browser, tmp_path, text, width):
    """Open the HTML `text` offline, and assert that it logs nothing, requests nothing and fits `width`."""
    path = tmp_path / "report.html"
    path.write_text(text, encoding="utf-8")
    page, events = browser.new_page(viewport={"width": width, "height": 800}, offline=True), []
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda payload: events.append(getattr(payload, "url", payload)))
    page.goto(path.as_uri())
    assert events == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_report_has_all_sections_for_every_model_kind(shop, any_model):
    page = html.unescape(render(shop, "m"))
    for text in fetch_column(shop, "SELECT description FROM mixclust.clusters('m')"):
        assert text in page or text.replace("number of rows", "number of orders") in page
    for row in fetch_records(shop, "FROM mixclust.features('m') WHERE role = 'ignored'"):
        assert f"<td>{row['name']}</td><td>{row['reason'].replace('object', 'customer')}</td>" in page
    for heading in ("sets each segment apart", "values are spread", "A map of", "Would more segments help"):
        assert heading in page
    info = fetch_records(shop, "FROM mixclust.info('m')")[0]
    assert ("How the fit settled" in page) == bool(info["objective_per_round"])
    assert ("(MDS)" in page) == (info["method"] == "k_mv_rep")


@pytest.mark.parametrize("width", [360, 1280])
def test_report_renders_offline_at_phone_and_desktop_width(shop, browser, tmp_path, width):
    shop.execute("CREATE TABLE m AS FROM mixclust.fit('customers', k := 4, names := MAP {1: 'young'})")
    page = open_page(browser, tmp_path, render(shop, "m"), width)
    assert page.inner_text("h1") == "4 segments of 2,000 customers"
    assert page.locator(".segments li").count() == 4 and "young" in page.inner_text(".segments li")
    assert page.locator(".heat-map tbody td").count() == 5 * 5
    boxes = [chart.bounding_box() for chart in page.locator("svg").all()]
    assert len(boxes) >= 7 and all(box["width"] > 280 and box["height"] > 80 for box in boxes)
    assert min(page.eval_on_selector_all("svg text", "all => all.map(t => t.getBoundingClientRect().height)")) >= 9


def test_report_of_orders_leads_with_the_results_of_the_calls(shop, browser, tmp_path):
    shop.execute(
        "CREATE TABLE m AS FROM mixclust.fit('orders', k := 4, object_id := 'customer_id', totals := 'amount')"
    )
    source = "FROM orders WHERE customer_id <= 1500 AND 'secret' <> ''"
    text = render(shop, "m", source, as_of="2025-12-31")
    page = open_page(browser, tmp_path, text, 360)
    arguments = f"'m', $${source}$$, as_of := '2025-12-31'"
    [(member_share, total_share)] = shop.execute(
        f"SELECT sum(n) / 1500, sum(share_of_total) FROM mixclust.outcomes({arguments}) WHERE lift > 1"
    ).fetchall()
    assert page.inner_text(".headline").startswith(f"{member_share:.0%} of customers bring {total_share:.0%} of amount")
    sizes = fetch_column(shop, f"SELECT count(*) FROM mixclust.predict({arguments}) GROUP BY cluster ORDER BY cluster")
    assert re.findall(r"([\d,]+) customers", page.inner_text(".segments")) == [f"{size:,}" for size in sizes]
    assert page.locator(".rules code").all_text_contents() == fetch_column(
        shop, f"SELECT condition FROM mixclust.rules({arguments})"
    )
    assert "31 Dec 2025" in page.inner_text(".moves") and "customers in the fit" in page.inner_text("main")
    assert min(int(count.replace(",", "")) for count in page.locator(".moves small").all_text_contents()) >= 5
    assert "secret" not in text and not re.search(r"\b(objects?|source rows|of rows)\b", page.inner_text("body"))


def test_outcome_of_few_rows_is_hidden(shop, tmp_path):
    shop.execute("CREATE TABLE t AS SELECT *, 10 AS w, if(customer_id = 1, 987654, NULL) AS bonus FROM customers")
    model = mixclust_db.fit("t", k=2, row_weight="w", partition_by="channel", exclude="bonus", connection=shop)
    stream = shop.table("t").to_arrow_table().to_reader()
    text = model.report(tmp_path / "report.html", stream, columns=["bonus", "spend"]).read_text()
    assert "987,654" not in text and text.count("differ in spend") == 3
    with pytest.raises(MixclustError, match="'columns' only with a source"):
        model.report(tmp_path / "report.html", columns=["spend"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CustomerID", "customers"),
        ("cust_no", "customers"),
        ("company_key", "companies"),
        ("userid", "users"),
        ("email", None),
        ("id", None),
    ],
)
def test_noun_is_taken_from_the_id_column(name, expected):
    noun = parse_noun(name)
    assert (noun and noun.plural) == expected


def test_markup_in_names_and_values_is_escaped(con, browser, tmp_path):
    columns, true_labels = create_blobs(k=2)
    values = np.array([MARKUP, "</svg></style><script>alert(2)</script>"])[true_labels]
    load_table(con, {f"<i>{MARKUP}": columns["x0"], '"><b>': values, "<u>": ["same"] * 600, "<s>": ["<em>数"] * 600})
    names = f"MAP {{1: '{MARKUP}', 2: '<b>数据'}}"
    con.execute(f"CREATE TABLE m AS FROM mixclust.fit('t', k := 2, partition_by := '<s>', names := {names})")
    page = open_page(browser, tmp_path, render(con, "m", "t", columns=[f"<i>{MARKUP}"]), 360)
    assert page.locator("img, script, b, u, s, em, i:not(:empty)").count() == 0
    for selector in (".findings", ".rules", ".segments", ".heat-map", ".legend", "figcaption:has-text('<i>')"):
        assert MARKUP in page.inner_text(selector)
    assert "<b>数据 2" in page.locator("svg text").all_text_contents()


@pytest.mark.parametrize(
    "source",
    [
        "SELECT 1 AS x",
        "SELECT 5 AS x, 'a' AS c FROM range(30)",
        "SELECT 'v' || range % 3 AS c FROM range(30)",
        "SELECT [range % 2, range % 3, 1.5] AS e FROM range(30)",
        "SELECT 1e130 * (range % 7) AS huge, 1e-130 * (range % 5) AS tiny, 1e15 + range % 3 AS far FROM range(90)",
        "SELECT TIME '08:00' + INTERVAL (range % 9) HOUR AS t, INTERVAL (range % 4) DAY AS i FROM range(90)",
        "SELECT make_timestamp(range % 50 * 60_000_000) AS t, if(range % 9, NULL, range) AS x FROM range(90)",
    ],
)
def test_degenerate_models_render_without_nan(con, source):
    con.execute(f"CREATE TABLE t AS {source}")
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 3)")
    page = render(con, "m", "t")
    assert page.count('class="description"') == len(fetch_records(con, "FROM mixclust.clusters('m')"))
    assert not re.search(r"\b(nan|inf|None)\b(?!:)", page)


def test_page_size_is_bounded_for_many_partitions_and_clusters(con):
    load_table(con, {**create_blobs(6_000)[0], "g": np.arange(6_000) % 30})
    con.execute("CREATE TABLE m AS FROM mixclust.fit('t', k := 25, method := 'kmeans', partition_by := 'g')")
    page = render(con, "m")
    assert page.count("<article") == 6 and "The 6 largest are shown" in page and "The 20 largest segments" in page
    assert len(page) < 3_000_000


def test_page_is_deterministic_and_omits_model_query(shop):
    shop.execute("CREATE TEMP TABLE m AS FROM mixclust.fit('customers', k := 2)")
    assert render(shop, "FROM m WHERE 'secret' <> ''") == render(shop, "m")


@pytest.mark.parametrize(("name", "pattern"), [("customers", "not a"), ("nothing", "nothing"), (" ", "blank")])
def test_invalid_model_name_raises_error(shop, name, pattern):
    with pytest.raises(MixclustError, match=pattern):
        render(shop, name)


def test_histograms_and_projection_match_source_rows(con):
    columns, true_labels = create_blobs(5_000, numbers=5)
    load_table(con, columns)
    [model] = read_models(con.sql("FROM mixclust.fit('t', k := 3)").to_arrow_table())
    subclusters, cluster_ids = Subclusters.from_model(model), np.arange(1, 4)
    histograms = estimate_histograms(model, subclusters, list_used_attributes(model)[0], cluster_ids)
    for label, shares in enumerate(histograms.shares):
        counts = np.histogram(columns["x0"][true_labels == label], histograms.edges)[0]
        assert np.abs(shares - counts / np.sum(true_labels == label)).sum() < 0.12
    projection = compute_projection(model, subclusters)
    points = np.column_stack([projection.x, projection.y])
    centres = np.array([points[projection.cluster_ids == cluster_id].mean(axis=0) for cluster_id in cluster_ids])
    assert (np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1) + 1 == projection.cluster_ids).all()


def test_overview_does_not_import_matplotlib_or_jinja():
    program = "import sys, mixclust_db.report.overview; print(sorted({'matplotlib', 'jinja2'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
