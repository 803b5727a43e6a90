"""The service's pages in headless Chromium."""

import shutil
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
MARKUP = "<img src=x onerror=alert(1)>"
KEY = "a-long-secret"
expect.set_options(timeout=30_000)

# uPlot's constructor is wrapped, so that a test can read the data of the plots that the page makes.
KEEP_PLOTS = """
window.plots = {};
window.uPlot = new Proxy(uPlot, {construct: (Plot, given) => (plots[given[2].id] = new Plot(...given))});
"""


@contextmanager
def chromium():
    program = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def console(browser, url, path=""):
    """A page that must raise no error, break no policy and ask nothing of another host. `asked` lists
    its requests, and `questions` the kinds of dialog that it opened, which are all accepted."""
    with browser.new_context(viewport={"width": 1360, "height": 900}) as context:
        page, faults = context.new_page(), []
        page.asked, page.questions = [], []
        page.on("request", lambda request: page.asked.append(request))
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: page.questions.append(dialog.type) or dialog.accept())
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.route(
            "**/uPlot.iife.min.js",
            lambda route: route.fulfill(
                content_type="text/javascript", body=route.fetch().text() + KEEP_PLOTS
            ),
        )
        page.goto(url + path)
        yield page
        assert not faults and "alert" not in page.questions
        assert all(request.url.removeprefix("blob:").startswith((url, "data:")) for request in page.asked)


def eventually(check):
    deadline = time.monotonic() + 30
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_no_wider_than_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page.evaluate("document.documentElement.scrollWidth") <= 360
