from tests.linear.conftest import terminal  # noqa: F401
