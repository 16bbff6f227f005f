"""`xpu-ops serve` on the loopback address, with the real `openai` client."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

import xpu_ops
from tests.commands.support import XPU_OPS, environment, save_checkpoint, stock_answer
from tests.pages import code_blocks, commands_in
from tests.support import ROOT
from xpu_ops.tools.commands import serve

PAGE = ROOT / "docs" / "server.md"
needs_server = pytest.mark.skipif(bool(serve.lacking_packages()), reason=f"needs {serve.lacking_packages()}")


@contextlib.contextmanager
def started(words, key="none", **variables):
    from tests.server.hosts import client_for

    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True, "env": environment() | variables}
    with (
        subprocess.Popen([*XPU_OPS, *map(str, words), "--port", "0"], **pipes) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127.0.0.1:\d+/v1", line)))
            with client_for(url, key) as client:
                yield SimpleNamespace(client=client, process=process, log=pool.submit(process.stderr.read))
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(checkpoint, device):
    example = next(words for block in code_blocks(PAGE, "sh") for _, words in commands_in(block))
    with started([*example, "--model", checkpoint, "--device", device]) as running:
        running.name = str(checkpoint)
        yield running
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(120) == 128 + signal.SIGTERM
        assert "ready: 16 at a time" in running.log.result() and "Traceback" not in running.log.result()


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

    def test_the_documented_client(self, server, expected, capsys, monkeypatch):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        example = code_blocks(PAGE, "python")[0]
        assert "http://127.0.0.1:8000/v1" in example
        example = example.replace("stream=True", "stream=True, temperature=0")
        exec(example.replace("http://127.0.0.1:8000/v1", str(server.client.base_url)), {})
        assert capsys.readouterr().out == expected("What is the capital of France?", 24)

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


@needs_server
def test_the_flags_a_model_off_the_plan_and_ctrl_c_during_an_answer(tmp_path, device):
    import openai

    save_checkpoint(tmp_path, hidden_act="mish", max_position_embeddings=2**17)
    flags = ["--served-name", "tiny", "--context", 100_000, "--slots", 2, "--allow-origin", "http://app.test/"]
    with started(["serve", "--model", tmp_path, "--device", device, *flags], "k", XPU_OPS_API_KEY="k") as server:
        server.name = "tiny"
        response = server.client.models.with_raw_response.list(extra_headers={"origin": "http://app.test"})
        assert [(model.id, model.max_model_len) for model in response.parse()] == [("tiny", 100_000)]
        assert response.headers["access-control-allow-origin"] == "http://app.test"
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="other").models.list()
        assert ask(server, "Hi").choices[0].message.content == stock_answer(tmp_path, device, "Hi", tokens=8)
        endless = ask(server, "Hi", max_tokens=-1, stream=True)
        next(chunk for chunk in endless if chunk.choices[0].delta.content)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shutting down"):
            text_of(endless)
        assert server.process.wait(120) == 128 + signal.SIGINT
        assert server.log.result().count("through generate") == 1 and "Traceback" not in server.log.result()


@needs_server
@pytest.mark.parametrize(
    ("address", "flags", "warns"), [("0.0.0.0", [], 1), ("0.0.0.0", ["--api-key=k"], 0), ("::1", [], 0)]
)
def test_an_open_address_with_no_key_gets_a_warning(address, flags, warns, command, checkpoint):
    listener = contextlib.nullcontext(mock.Mock(getsockname=lambda: (address, 8000)))
    with (
        mock.patch.object(serve, "_listen", return_value=listener),
        mock.patch.object(serve.services, "running", side_effect=KeyboardInterrupt),
    ):
        assert command("serve", checkpoint, *flags)[2].count("anyone who reaches") == warns


@needs_server
def test_an_empty_key_is_refused(command, checkpoint, monkeypatch):
    monkeypatch.setenv("XPU_OPS_API_KEY", "")
    status, _, err = command("serve", checkpoint)
    assert status == 1 and "XPU_OPS_API_KEY" in err


@needs_server
def test_the_benchmark(command, tmp_path):
    from xpu_ops.tools.bench import serve as bench
    from xpu_ops.tools.bench.vocabulary import random_tokenizer

    save_checkpoint(tmp_path, vocab_size=4000, max_position_embeddings=1024)
    with (
        mock.patch.object(bench.models.ModelChoice, "tokenizer", return_value=random_tokenizer(4000)),
        mock.patch.object(bench.Service, "submit", autospec=True, side_effect=bench.Service.submit) as submit,
    ):
        status, out, _ = command("bench serve", tmp_path, "--clients", 3, "--long", 100, "--tokens", 8)
    figures = dict(re.findall(r"^(.*?) +([\d.]+)$", out.partition("\n\n")[2], re.MULTILINE))
    assert status == 0 and len(figures) == 9 and float(figures["3 clients, tokens/s"]) > 0
    turns = [call.args[1] for call in submit.call_args_list if call.args[1].steering.bias][:3]
    assert [job.cached - len(turns[0].prompt) for job in turns[1:]] == [7, 0]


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


def test_a_missing_package_is_named(command, checkpoint):
    with mock.patch.object(serve, "_PACKAGES", ("transformers", "no_such_package")):
        status, _, err = command("serve", checkpoint)
    assert status == 1 and "serve needs no_such_package: pip install" in err
