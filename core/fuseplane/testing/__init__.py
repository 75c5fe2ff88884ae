"""The conformance kit, for pytest. `fuseplane check` runs the same checks without it.

Only `conformance` and the option of `pytest -p fuseplane.testing` are public. No entry point loads this module, so a
run of pytest that does not ask for it is untouched.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest

    from fuseplane.testing.session import Session

__all__ = ["conformance"]


def conformance(**settings: Any) -> Callable[..., None]:
    """A test function with a case for each check. The keywords are the flags of `fuseplane check`.

    test_acme = conformance(platform="acme")
    """
    import pytest

    session = _session(settings)

    @pytest.mark.parametrize("check", session.names)
    def test(check: str, request: pytest.FixtureRequest) -> None:
        request.node.parent.addfinalizer(session.close)  # its process serves the module's other cases too
        _run(session, check)

    return test


def pytest_addoption(parser: "pytest.Parser") -> None:
    about = "add a test for each of Fuseplane's conformance checks of this platform"
    parser.getgroup("fuseplane").addoption("--fuseplane-platform", metavar="NAME", action="append", help=about)


def pytest_collection_modifyitems(session: "pytest.Session", items: "list[pytest.Item]") -> None:
    import pytest

    from fuseplane.errors import FuseplaneError

    for platform in session.config.getoption("--fuseplane-platform", None) or ():
        try:
            checks = _session({"platform": platform})
        except FuseplaneError as error:
            raise pytest.UsageError(str(error)) from None
        session.config.add_cleanup(checks.close)
        for name in checks.names:
            run = partial(_run, checks, name)
            items.append(pytest.Function.from_parent(session, name=f"{platform}/{name}", callobj=run))


# Before -k and -m choose among the tests. The decorator would need pytest to be installed.
pytest_collection_modifyitems.pytest_impl = {"tryfirst": True}  # type: ignore[attr-defined]


def _session(settings: dict[str, Any]) -> "Session":
    from fuseplane.testing.session import Session
    from fuseplane.testing.settings import CheckSettings

    return Session(CheckSettings(**{"timing": False} | settings))


def _run(session: "Session", name: str) -> None:
    import pytest

    result = session.run(name)
    if result.status == "failed":
        pytest.fail(result.message, pytrace=False)
    if result.status != "passed":
        pytest.skip(f"{name} is {result.status}: {result.message}")
