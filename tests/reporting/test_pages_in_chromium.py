"""The dashboard and the HTML report in a real browser, with the network off."""

import pytest
from markdown_it import MarkdownIt

from dp_gate import Approval
from dp_gate.reporting import charts, dashboard, report

pytestmark = pytest.mark.integration

MARKUP = '<img src=x onerror="document.title=1"></td><script>document.title=1</script>'
LONG_NAME = "a_model_with_a_name_that_goes_on_" + "and_on_" * 8

CLIPPED_LABELS = """() => [...document.querySelectorAll('svg text')].filter(text => {
    const own = text.getBoundingClientRect(), all = text.ownerSVGElement.getBoundingClientRect();
    return own.width && (own.left < all.left - 1 || own.right > all.right + 1
        || own.bottom > all.bottom + 1);
}).map(text => text.textContent)"""


@pytest.fixture
def gate(history):
    history.add_model(LONG_NAME, window_days=1)
    segments = {"column": "tenant", "values": [MARKUP]}
    history.begin(dataset={"segments": segments, "report": {"adversary": MARKUP}})
    for day in range(5):
        history.expire(day)
        for model in ("ranker", LONG_NAME):
            history.retrain(day, model, rows=history.window(day, tenant=MARKUP))
    history.project.edit(dataset={"budget": {"epsilon": 9.0}})
    history.gate.apply(override="interactions", approval=Approval(reason=MARKUP, approver=MARKUP))
    return history.gate


@pytest.fixture
def show(browser, tmp_path):
    context = browser.new_context(offline=True)
    asked = []

    def load(html, width):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: asked.append(message.text))
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield load
    context.close()
    assert {url for url in asked if not url.startswith("data:")} == {
        (tmp_path / "page.html").as_uri()
    }


def test_dashboard_fits_each_screen_with_legible_charts(gate, show):
    html = dashboard(gate)
    for width in (1280, 800, 360):
        page = show(html, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        shown = page.locator("svg:visible")
        assert shown.count() == 3
        for chart in shown.all():
            assert 13 * chart.bounding_box()["width"] / float(chart.get_attribute("width")) >= 11
        assert page.evaluate(CLIPPED_LABELS) == []
    assert MARKUP in page.inner_text("body")
    assert "δ 1e-9, Rényi filter at order 6, 4 releases" in page.inner_text(".tiles")
    assert page.locator("script, img").count() == 0


def test_report_fits_each_screen_and_keeps_users_text_as_text(gate, show):
    html = report(gate, "ranker").html()
    for width in (1280, 360):
        page = show(html, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.inner_text(".headline strong") == "ε 6.604, δ 1e-9"
    assert page.inner_text("body").count(MARKUP) == 4
    assert page.locator("script, img").count() == 0


def test_embedded_charts_load_as_images_of_the_dialogs_width(gate, show):
    markdown = MarkdownIt()
    markdown.validateLink = lambda url: url.startswith("data:image/")
    page = show(markdown.render("\n\n".join(charts(gate, "interactions").values())), 460)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [440] * 3
