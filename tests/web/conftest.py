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


@pytest.fixture(scope="package")
def _kept():
    """The page of the last test, by its server and look. A load takes longer than most tests."""
    return {}


@pytest.fixture
def visit(browser, _kept, request, tmp_path):
    failures = request.session.testsfailed

    def visit(server=None, **look):
        key = server or request.getfixturevalue("packed"), *look.items()
        if key in _kept:
            _kept[key].close_everything()
        else:
            close()
            _kept[key] = FrontEnd(browser, key[0], **look)
        return _kept[key]

    def close():
        while _kept:
            _kept.popitem()[1].page.context.close()

    yield visit
    for front in list(_kept.values()):
        front.page.screenshot(path=tmp_path / "end.png")
        errors, front.errors = front.errors_of_the_pack(), []
        if request.session.testsfailed > failures:
            close()
        assert errors == []
