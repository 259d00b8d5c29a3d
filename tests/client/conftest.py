from tests.service.fixtures import client, server  # noqa: F401
