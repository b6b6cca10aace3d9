"""The page of `explain`, in headless Chromium."""

import runpy
import shutil

import pytest

import lazygrad
from lazygrad.core.composite import Composite

sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

MARKUP = "</script><img src=x onerror=alert(1)><!--$data"
PROGRAM = f"""\
x, w = torch.realize(torch.randn(64, 96), torch.randn(40, 96))
h = marked(x @ w.T)  # {MARKUP}
y = h.softmax(-1)
"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Opens a page. In the end it must have asked for nothing else, and have had no error or dialog."""
    page, visited, requests, faults = browser.new_page(viewport={"width": 1400, "height": 900}), [], [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: faults.append(message.text))  # the page's own policy reports here
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))

    def go_to(path):
        visited.append(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield go_to
    page.close()
    assert (requests, faults) == (visited, [])


def test_choosing_a_kernel_shows_its_source_and_the_users_line(visit, tmp_path):
    script = tmp_path / "<b>model&amp;.py"
    script.write_text(PROGRAM)
    y = runpy.run_path(str(script), {"torch": lazygrad, "marked": Composite(lambda x: x + 1, MARKUP)})["y"]
    product, softmax = lazygrad.kernels(y)
    page = visit(lazygrad.explain(y, path=tmp_path / "page.html"))

    page.click("#graph .kernel >> nth=1")
    assert page.text_content("#source") == softmax.source and page.locator("#source .keyword").count() > 10
    assert page.locator("#lines code").all_text_contents() == ["y = h.softmax(-1)"]
    assert "only elementwise work can follow a product" in page.text_content("#splits")

    page.click("#splits button")
    assert page.text_content("#source") == product.source
    assert page.locator("#lines code").all_text_contents() == [PROGRAM.splitlines()[1]]
    assert page.text_content("#lines small") == f"<b>model&amp;.py:2 · matmul, {MARKUP}"
    page.click("text=Fused loop")
    assert MARKUP in page.text_content("#source")

    for view in "Kernels", "Lines", "Graph":
        page.click(f"#views >> text={view}")
        assert page.locator("#view .kernel").count() == 2 and page.locator("img, #view b, #lines b").count() == 0
    assert page.locator("#roofline .kernel").count() == 2 and page.locator("#roofline .roof").count() >= 1
    page.click("#memory", position={"x": 300, "y": 80})
    assert page.text_content("h2") == f"2 {softmax.name}"


def test_a_training_step_can_be_searched(visit, tmp_path):
    layers = [lazygrad.nn.Linear(32, 32) for _ in range(12)]
    model, x = lazygrad.nn.Sequential(*layers), lazygrad.randn(32, 32)
    optimizer = lazygrad.optim.SGD(model.parameters(), 0.1)
    with lazygrad.reporting(tmp_path / "steps.html"):
        lazygrad.realize(x, *model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            model(x).logsumexp(1).mean().backward()
            optimizer.step()
    page = visit(tmp_path / "steps.html")
    assert "It ran 2 times" in page.text_content("#summary") and page.locator("#graph .kernel").count() > 30
    page.fill("#search", "logsumexp_grad")
    page.press("#search", "Enter")
    assert "logsumexp_grad" in page.text_content("#lines")
    assert page.locator("#graph .kernel:not(.unmatched)").count() == page.locator("#graph .chosen").count() == 1
    page.select_option("#plans", index=1)
    assert "It ran once" in page.text_content("#summary")


def test_a_page_with_nothing_to_show_says_why(visit, tmp_path):
    x = lazygrad.ones(3).exp()
    assert "not run" in visit(lazygrad.explain(x, path=tmp_path / "a.html", backend="cuda")).text_content("#summary")
    assert "computed already" in visit(lazygrad.explain(x.realize(), path=tmp_path / "b.html")).text_content("#summary")
