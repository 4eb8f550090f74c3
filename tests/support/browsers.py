import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

QUIET_BROWSER = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
needs_browser = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")


@contextmanager
def open_page(url, width=1280):
    """Yields the page and the list of all that it fetches. An error in its script fails the test."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER).new_page()
        page.set_viewport_size({"width": width, "height": 800})
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        yield page, fetched
        assert not errors


def off_screen(page, selector):
    """The texts of the matching elements that reach past the left or the right edge."""
    assert page.locator(selector).count()
    return page.locator(selector).evaluate_all(
        """all => all.filter(one => {
            const box = one.getBoundingClientRect();
            return box.left < 0 || box.right > document.documentElement.clientWidth;
        }).map(one => one.textContent)"""
    )
