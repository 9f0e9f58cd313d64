import pytest

from causalgraph.data.prepare import Reading


@pytest.fixture
def read():
    """Gives the normalised columns of a file or frame, under the keywords of `estimate`."""

    def read(data, columns, optional=(), identifiers=(), **keywords):
        source = Reading(**keywords).open(data)
        return source.table(columns, optional, identifiers).whole("A test")

    return read
