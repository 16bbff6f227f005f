"""Servers on the loopback address, in the test's own process, and a scripted engine to stand behind one."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import openai

from xpu_ops.decode.sampler import Rules
from xpu_ops.engine.jobs import Update
from xpu_ops.hf.serving.settings import Defaults
from xpu_ops.server.hosting import Host
from xpu_ops.server.orders import Served

NAME = "the/model"


def client_for(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)  # past any proxy in the environment
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=300, http_client=direct)


@contextlib.contextmanager
def hosted(service, tokenizer, **options):
    """Gives the `openai` client, a plain HTTP one, and what is served."""
    served = Served(NAME, service, tokenizer)
    host = Host(served, logs=False, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=host.serve_on, args=(listener,), daemon=True)
        thread.start()
        try:
            with (
                client_for(f"http://127.0.0.1:{port}/v1") as client,
                openai.DefaultHttpxClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http,
            ):
                yield SimpleNamespace(client=client, http=http, port=port, **vars(served))
        finally:
            host.should_exit = True
            thread.join(60)


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Scripted:
    """In place of a `Service`, it answers each job with the tokens of `text`, which its constraint must allow."""

    context, slots, is_healthy = 1 << 16, 1, True

    def __init__(self, tokenizer):
        self.tokenizer, self.ids, self.vocabulary = tokenizer, len(tokenizer), len(tokenizer)
        self.defaults = Defaults(Rules(stops=(tokenizer.eos_token_id,)), 0, {}, {})
        self.text, self.jobs = "", []

    def __len__(self):
        return 0

    def close(self):
        """It has no job that could be running."""

    def submit(self, job):
        self.jobs.append(job)
        tokens = [*self.tokenizer.encode(self.text, add_special_tokens=False), self.tokenizer.eos_token_id]
        for count, token in enumerate(tokens, 1):
            if job.constraint:
                if token not in allowed_by(job.constraint):
                    return job.listener(Update(error=ValueError(f"banned: {self.tokenizer.decode(tokens[:count])}")))
                job.constraint.add(token)
            finish = "stop" if token in job.rules.stops else "length" if count == job.limit else ""
            job.listener(Update(token, finish=finish))
            if finish:
                return None


def allowed_by(constraint):
    bits = int.from_bytes(constraint.masks(())[0], "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]
