"""`xpu-ops serve` on the loopback address, with the real `openai` client."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

import xpu_ops
from tests.commands.support import XPU_OPS, environment, stock_answer
from tests.pages import code_blocks, commands_in
from tests.support import ROOT
from xpu_ops.tools.commands import serve

PAGE = ROOT / "docs" / "commands.md"
needs_server = pytest.mark.skipif(bool(serve.what_is_lacking()), reason=f"needs {serve.what_is_lacking()}")

# The model's process runs this file too, as it starts.
COUNTING = """
import sys
from xpu_ops import cli
from xpu_ops.runtime.recording import Recording

def counting(*arguments, replay=Recording.replay, **options):
    with open("replays", "a") as tally:
        tally.write(".")
    replay(*arguments, **options)

Recording.replay = counting
if __name__ == "__main__":
    sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def server(checkpoint, device, tmp_path_factory):
    import openai

    folder = tmp_path_factory.mktemp("server")
    (folder / "counting.py").write_text(COUNTING)
    (example,) = (words for block in code_blocks(PAGE, "sh") for _, words in commands_in(block) if words[0] == "serve")
    words = [sys.executable, "counting.py", *example, "--model", checkpoint, "--device", str(device), "--port", "0"]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=environment(), cwd=folder, **pipes) as process, ThreadPoolExecutor(1) as pool:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+/v1", line)))
            log = pool.submit(process.stderr.read)
            direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy in the environment
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=300, http_client=direct) as client:
                yield SimpleNamespace(client=client, name=str(checkpoint), folder=folder)
            process.send_signal(signal.SIGTERM)
            # Triton's binding reports leaks of its own at exit. Ours would be multiprocessing's semaphores.
            assert "Application shutdown complete" in log.result(300) and "resource_tracker" not in log.result()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def expected(checkpoint, device):
    """Stock transformers' answer, on the rounded weights that the example serves."""
    model = xpu_ops.dequantize(xpu_ops.load(checkpoint, bits=4, device=device))
    xpu_ops.unpatch(model)
    return lambda text, tokens=8: stock_answer(checkpoint, device, text, tokens=tokens, model=model)


def ask(server, text, **options):
    options = {"model": server.name, "max_tokens": 8, "temperature": 0} | options
    return server.client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)


def text_of(stream):
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)


@needs_server
@pytest.mark.installed
class TestServer:
    def test_answers_whole_and_streamed(self, server, expected):
        assert [model.id for model in server.client.models.list()] == [server.name]
        assert ask(server, "Hi").choices[0].message.content == expected("Hi")
        assert text_of(ask(server, "Hi", stream=True)) == expected("Hi")

    @pytest.mark.parametrize("options", [{}, {"stream": True}, {"stream": True, "temperature": 0.8, "top_p": 0.9}])
    def test_answers_come_from_the_decode_plan(self, server, options):
        tally = server.folder / "replays"
        tally.write_text("")
        answer = ask(server, "Hi", max_tokens=30, **options)
        text = text_of(answer) if options else answer.choices[0].message.content
        assert text and len(tally.read_text()) >= 29  # the first token comes from the prompt's forward

    def test_the_documented_client(self, server, capsys, monkeypatch):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (example,) = code_blocks(PAGE, "python")
        assert "http://127.0.0.1:8000/v1" in example
        exec(example.replace("http://127.0.0.1:8000/v1", str(server.client.base_url)), {})
        assert len(capsys.readouterr().out) == 24

    def test_the_other_endpoints(self, server, expected):
        options = {"model": server.name, "temperature": 0}
        completion = server.client.completions.create(prompt="<s>uHi</s><s>a", max_tokens=8, **options)
        response = server.client.responses.create(input="Hi", max_output_tokens=8, **options)
        assert completion.choices[0].text == response.output_text == expected("Hi")

    def test_a_temperature_samples_and_a_seed_repeats(self, server):
        first, again, other = (text_of(ask(server, "Hi", temperature=2, seed=seed, stream=True)) for seed in (1, 1, 2))
        assert first == again != other

    def test_two_clients_at_once(self, server, expected):
        texts = ["one", "another"]
        streams = [ask(server, text, max_tokens=40, stream=True) for text in texts]
        with ThreadPoolExecutor(2) as pool:
            assert list(pool.map(text_of, streams)) == [expected(text, 40) for text in texts]

    def test_a_client_that_leaves_frees_the_model(self, server, expected):
        with ask(server, "Hi", max_tokens=100_000, stream=True) as endless:
            next(chunk for chunk in endless if chunk.choices[0].delta.content)
        assert ask(server, "Next").choices[0].message.content == expected("Next")

    def test_bad_requests(self, server, expected, checkpoint, tmp_path):
        import openai

        other = str(shutil.copytree(checkpoint, tmp_path / "other"))
        for text, options, message in (
            ("Hi", {"model": other}, "pinned to"),
            ("Hi", {"temperature": -1}, "temperature"),
            ("Hi", {"extra_body": {"colour": "red"}}, "Unexpected fields"),
            ("Hi", {"extra_body": {"generation_config": json.dumps({"custom_generate": other})}}, "runs no"),
            ("x" * 2**17, {}, "takes at most 131072"),
        ):
            with pytest.raises((openai.BadRequestError, openai.UnprocessableEntityError)) as refusal:
                ask(server, text, **options)
            assert message in refusal.value.response.text
        assert ask(server, "Hi").choices[0].message.content == expected("Hi")


@needs_server
def test_a_port_that_is_taken(command, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = command("serve", checkpoint, "--port", taken.getsockname()[1])
    assert status == 1 and err.startswith("xpu-ops: cannot listen on 127.0.0.1") and "another --port" in err


@needs_server
@pytest.mark.slow
def test_weights_that_do_not_load_get_one_line(checkpoint, device, tmp_path):
    broken = shutil.copytree(checkpoint, tmp_path / "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    words = [*XPU_OPS, "serve", "--model", broken, "--device", str(device), "--port", "0"]
    done = subprocess.run(words, capture_output=True, text=True, env=environment(), timeout=600, check=False)
    assert done.returncode == 1 and done.stderr.splitlines()[1].startswith(f"xpu-ops: {broken} has no weights")


def test_an_old_transformers_is_named(command, checkpoint):
    with mock.patch.object(serve, "_PACKAGES", ()), mock.patch.object(serve.metadata, "version", return_value="5.9.0"):
        status, _, err = command("serve", checkpoint)
    assert status == 1 and "needs a transformers newer than 5.9.0: pip install" in err
