import gzip

import pytest


@pytest.fixture
def file(tmp_path):
    def file(name, content):
        path, content = tmp_path / name, content.encode() if isinstance(content, str) else content
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return path

    return file
