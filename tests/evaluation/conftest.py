from tests.interop.conftest import exported  # noqa: F401
