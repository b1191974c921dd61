from tests.parallel.conftest import ranks  # noqa: F401
