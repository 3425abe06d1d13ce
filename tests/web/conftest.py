import warnings

import pytest
from support.browser import FrontEnd, chromium, find_chromium


@pytest.fixture(scope="package")
def browser():
    if find_chromium() is None:
        message = "NO CHROMIUM FOUND: the front end was NOT tested. Install it, or set CHROMIUM_PATH."
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    with chromium() as running:
        yield running


@pytest.fixture
def visit(browser, request, tmp_path):
    opened = []

    def visit(server=None, **look):
        opened.append(FrontEnd(browser, server or request.getfixturevalue("packed"), **look))
        return opened[-1]

    yield visit
    for front in opened:
        front.page.screenshot(path=tmp_path / "end.png")
        front.page.context.close()
        assert front.errors_of_the_pack() == []
