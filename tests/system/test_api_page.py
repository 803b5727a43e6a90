"""`/docs` in a browser that reaches no other host."""

from playwright.sync_api import expect

from tests.support.browser import KEY, console
from tests.support.processes import forked


def execute(block):
    """Open a route, press Execute, and give the status of its answer."""
    block.locator(".opblock-summary-control").click()
    with block.page.expect_response(lambda answer: "/console/" not in answer.url, timeout=60_000) as asked:
        block.get_by_role("button", name="Execute").click()
    for text in block.locator("textarea.body-param__text").all():
        assert text.input_value().count("\n") < 100
    block.locator(".opblock-summary-control").click()
    return asked.value.status


def test_after_authorize_the_examples_run_with_nothing_typed(browser, tmp_path):
    with forked(tmp_path, key=KEY) as server, console(browser, server.url, "/docs") as page:
        blocks = page.locator(".opblock")
        assert execute(blocks.filter(has_text="/models")) == 401
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".auth-container input").fill(KEY)
        with page.expect_response("**/openapi.json"):
            page.locator(".auth-container .authorize").click()
        page.locator(".auth-container .btn-done").click()
        expect(blocks.first).to_contain_text("/calibrate")
        names = ("method", "path")
        statuses = {
            tuple(block.locator(f".opblock-summary-{name}").inner_text() for name in names): execute(block)
            for block in blocks.all()
        }
        # The built-in has no score to explain.
        assert statuses.pop(("POST", "/abide/explain")) == 409
        assert len(statuses) > 20 and {route: code for route, code in statuses.items() if code >= 300} == {}
