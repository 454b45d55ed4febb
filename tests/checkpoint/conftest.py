import pytest

from tests.checkpoint.models import saved


@pytest.fixture
def llama(tmp_path):
    saved("llama", tmp_path / "my llama")
    (tmp_path / "my llama" / "tokenizer.json").write_text("{}")
    return tmp_path / "my llama"


@pytest.fixture
def sharded(tmp_path):
    saved("llama", tmp_path / "sharded", max_shard_size="100KB")
    return tmp_path / "sharded"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new" / "int8 é"
