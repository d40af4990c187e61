"""A page in headless Chromium, driven by Playwright. Chromium comes from PATH."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def open_page(url, **context_options):
    """Yield a Playwright page at `url`, and fail if it raised or logged an error.

    `context_options` are Playwright's, such as `viewport` and `color_scheme`.
    """
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        pytest.fail("This test needs Chromium on PATH: apt-get install chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        page = browser.new_page(**context_options)
        errors = []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(url)
        yield page
        assert not errors
