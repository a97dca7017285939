"""`onward chat` at a terminal, and the mistakes that need no model."""

import os
import pty
import signal

import pytest
from typer.testing import CliRunner

from onward import RequestError
from onward.cli import app
from tests.checkpoints import SMOL_135M
from tests.launch import Command


@pytest.mark.slow
def test_a_conversation(server):
    system, first, second = "Be brief.", "What is the capital of France?", "And of Italy?"
    messages, replies = [{"role": "system", "content": system}], []
    for text in (first, second):
        messages.append({"role": "user", "content": text})
        replies.append(server.chat(messages).choices[0].message.content)
        messages.append({"role": "assistant", "content": replies[-1]})
    keyboard, terminal = pty.openpty()
    flags = ["--system", system, "--temperature", 0, "--max-model-len", 1024]
    with Command("chat", SMOL_135M, *flags, stdin=terminal) as chat:

        def enter(line, pattern):
            os.write(keyboard, f"{line}\n".encode())
            chat.wait_for_output(pattern)

        enter(f"{first}\n\n{second}", r"Ctrl-D leaves\n.+\n.+\n")
        assert chat.output().splitlines()[-2:] == replies
        enter("a " * 1024, r"the context is full: .* 1024 tokens")
        enter("/clear\nCount from 1 to 500, and explain each number.", r"conversation\n.")
        chat.process.send_signal(signal.SIGINT)
        chat.wait_for_output(r"conversation\n(?s:.+)\n\n\Z")
        enter(f"/clear\n{first}", rf"\n\n{replies[0]}\n")
        os.write(keyboard, b"\x04")
        assert chat.process.wait(60) == 0
        assert "Traceback" not in chat.output()
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "no-such-model", " "], "the prompt is empty"),
        (["generate", "no-such-model", "Hi", "--temperature", "3"], "temperature"),
        (["chat", "no-such-model", "--top-p", "nan"], "top_p"),
    ],
)
def test_mistakes_do_not_wait_for_the_model(arguments, message):
    with pytest.raises(RequestError, match=message):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
