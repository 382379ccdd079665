import pytest

from lockstep.rl.chat.byte_tokenizer import write_byte_tokenizer
from lockstep.rl.chat.format import ChatFormat
from tests.rl.agent.played import THINKING


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_byte_tokenizer(folder, 320, THINKING)
    return ChatFormat(folder)
