"""Opens the report's page in Chromium, from a local file."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Any error, dialog, refused resource or request for another file fails the test."""
    page, path = browser.new_page(offline=True), tmp_path / "report.html"
    troubles, requests = [], []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda trouble: troubles.append(str(trouble)))
    page.on("request", lambda request: requests.append(request.url.partition("#")[0]))

    def open_page(report, *title, size=None):
        path.write_text(report if isinstance(report, str) else report.to_html(*title), "utf-8")
        if size:
            page.set_viewport_size(size)
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not troubles and set(requests) <= {path.as_uri()}
