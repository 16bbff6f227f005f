"""Bad, large, abandoned and many requests, on a tiny model."""

import gc
import json
import random
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import pytest
import torch

import xpu_ops
from tests.hf.tiny import tiny_model
from tests.server.families import byte_tokenizer, needs_parser
from tests.server.hosts import NAME, Scripted, client_for, hosted, wait_until
from xpu_ops.engine.jobs import Job
from xpu_ops.engine.runner import Runner
from xpu_ops.engine.sizing import Wishes
from xpu_ops.hf.serving.in_turn import InTurn
from xpu_ops.hf.serving.service import Service
from xpu_ops.runtime import devices
from xpu_ops.server import app, encoding, transport
from xpu_ops.server.encoding import Encoder
from xpu_ops.server.exchange import Exchange

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TEMPLATE = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}</s>{% endfor %}<s>a{{ more }}"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "ignore_eos": True}
ENDLESS = HI | {"max_tokens": 100_000}


def tokenizer():
    return byte_tokenizer(TEMPLATE, "</s>")


def service_of(device, context=1 << 17, **settings):
    model = tiny_model("llama", vocab_size=260, max_position_embeddings=1 << 17, eos_token_id=256, **settings)
    xpu_ops.patch(model.to(device))
    return Service(model, Wishes(1 << 28, context, slots=4, prefixes=8))


@pytest.fixture(scope="module")
def server(device):
    with service_of(device) as service, hosted(service, tokenizer()) as running:
        yield running


def post(server, path, body, **options):
    content = body if isinstance(body, bytes) else json.dumps(body)
    return server.http.post(path, content=content, **options)


def opened(server, body, path=CHAT):
    """A connection that has sent its request."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


def schema(value, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value, **more}}}


def settings(**values):
    return {"generation_config": json.dumps(values)}


_TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}]}
_F = {"type": "function", "name": "f"}
_IMAGE = {"type": "image_url", "image_url": {"url": "file:///no/such.png"}}
BAD = [
    (CHAT, {}, "messages"),
    (CHAT, b"[]", "JSON object"),
    (CHAT, b"{", "JSON"),
    (CHAT, b'{"messages": "\xff"}', "UTF-8"),
    (CHAT, b"[" * 100_000, "JSON"),
    (CHAT, b'{"temperature": NaN}', "JSON"),
    (CHAT, {"messages": "hi"}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "hi"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [_IMAGE]}]}, "image_url"),
    (CHAT, {"messages": [{"role": "user", "content": "x" * (1 << 17)}]}, "maximum context length is 131072"),
    (CHAT, HI | {"model": "other"}, "pinned to"),
    (CHAT, HI | {"temperature": -1}, "temperature"),
    (CHAT, HI | {"frequency_penalty": 2.5}, "frequency_penalty"),
    (CHAT, HI | {"n": 65}, "n:"),
    (CHAT, HI | {"stop": ["x"] * 33}, "stop"),
    (CHAT, HI | {"logit_bias": {"260": 1}}, "logit_bias"),
    (CHAT, HI | {"audio": {"voice": "x"}}, "audio"),
    (CHAT, HI | {"modalities": ["audio"]}, "modalities"),
    (CHAT, HI | {"grammar": "root ::= 'a'"}, "grammar"),
    (CHAT, HI | {"tool_choice": "required"}, "tool_choice"),
    (CHAT, HI | _TOOLS | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
    (CHAT, HI | {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, HI | schema({"type": "hiccup"}), "response_format"),
    (CHAT, HI | schema({"$ref": "file:///no/such.json"}), "response_format"),
    (CHAT, HI | schema({"type": "array", "uniqueItems": True}, strict=True), "uniqueItems"),
    (CHAT, HI | schema({"description": "x" * 300_000}), "at most 262144 bytes"),
    (CHAT, HI | {"chat_template_kwargs": {"chat_template": "{{ 7 * 7 }}"}}, "chat_template is no variable"),
    (CHAT, HI | settings(custom_generate="some/where"), "runs no custom_generate"),
    (CHAT, HI | settings(forced_eos_token_id=999), "forced_eos_token_id"),
    (CHAT, HI | settings(no_repeat_ngram_size="x"), "generation_config"),
    (CHAT, HI | {"generation_config": "{"}, "generation_config"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [-1]}, "prompt"),
    (COMPLETIONS, {"prompt": [1 << 70]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 33, "n": 2}, "at most 64"),
    (COMPLETIONS, {"prompt": "a", "best_of": 3}, "best_of"),
    (COMPLETIONS, {"prompt": "a" * 30_000, "echo": True, "logprobs": 20}, "at most 500000"),
    (COMPLETIONS, {"prompt": "a" * 3_000_000}, "the prompt has more"),
    (CHAT, {"messages": [{"role": "user", "content": "x" * 3_000_000}]}, "the prompt has more"),
    (RESPONSES, {"input": "a", "tools": [{"type": "custom", "name": "f"}]}, "custom"),
    (RESPONSES, {"input": "a", "tools": [_F, {"type": "namespace", "name": "n", "tools": [_F]}]}, "namespaces"),
    (RESPONSES, {"input": 3}, "input"),
    (RESPONSES, {"input": [{"type": "item_reference"}]}, "input[0].type"),
    (RESPONSES, {"input": "Hi", "previous_response_id": "resp_1"}, "previous_response_id"),
]


@pytest.mark.parametrize(("path", "body", "named"), BAD, ids=[named for *_, named in BAD])
def test_a_bad_request_gets_400_and_its_cause(path, body, named, server):
    response = post(server, path, body)
    assert response.status_code == 400 and named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": [], "logit_bias": {}, "tools": None, "seed": None, "model": f"{NAME}@main"},
        {"keep_alive": "5m", "store": True, "user": "x", "audio": None, "reasoning_effort": "low"},
        {"top_k": -1, "min_p": 0.1, "repetition_penalty": 1.1, "seed": 1 << 70, "temperature": 1e-9},
        settings(pad_token_id=0, transformers_version="5", typical_p=1.0, eos_token_id=999),
        settings(eos_token_id=999_999, exponential_decay_length_penalty=[0, 1.5]),
        settings(typical_p=0.5, do_sample=True, suppress_tokens=[1, 999]),
        schema({"type": "array", "uniqueItems": True, "minItems": 5}),
    ],
)
def test_what_is_taken_or_passed_over(fields, server):
    response = post(server, CHAT, json.dumps(HI | fields).encode("utf-8-sig"))
    assert response.status_code == 200 and response.json()["usage"]["completion_tokens"] == 3


def test_template_variables(server):
    body = HI | {"chat_template_kwargs": {"more": "{{ 7 * 7 }}"}}
    assert post(server, CHAT, body).json()["usage"]["prompt_tokens"] == 7 + len("{{ 7 * 7 }}")


def test_routes(server):
    for path, body in (CHAT, HI), (COMPLETIONS, {"prompt": "a"}), (RESPONSES, {"input": "a"}):
        response = post(server, path, body | {"stream": True, "max_tokens": 2}, headers={"x-request-id": "7"})
        assert response.text.endswith("\n\ndata: [DONE]\n\n") and response.headers["x-request-id"] == "7"
    assert server.http.get("/health").json() == {"status": "ok"} and server.http.options("/v1/models").is_success
    assert server.client.models.retrieve(NAME).id == server.client.models.list().data[0].id == NAME
    for path in "/reset", "/docs", "/openapi.json", "/load_model", "/v1/models/other":
        assert server.http.get(path).json()["error"] and server.http.post(path).status_code in (404, 405)


def test_a_large_body_is_refused_and_below_that_nobody_waits_for_the_tokenizer(server):
    assert post(server, COMPLETIONS, {"prompt": "x" * 4_000_000}).status_code == 413
    assert server.http.post(COMPLETIONS, content=iter([b" " * (1 << 20)] * 4)).status_code == 413
    has_begun, may_end, encode = threading.Event(), threading.Event(), Encoder.encode

    def slow(encoder, text, *rest):
        if len(text) > 1000:
            has_begun.set()
            assert may_end.wait(120)
        return encode(encoder, text, *rest)

    with mock.patch.object(Encoder, "encode", slow), ThreadPoolExecutor(5) as pool:
        body = {"messages": [{"role": "user", "content": "x" * 200_000}]}
        large = [pool.submit(post, server, CHAT, body) for _ in range(5)]
        assert has_begun.wait(120) and post(server, CHAT, HI).status_code == 200
        may_end.set()
        assert [each.result().status_code for each in large] == [400] * 5


@pytest.mark.parametrize("body", [ENDLESS, ENDLESS | {"stream": True, "n": 6}, ENDLESS | settings(typical_p=0.5)])
def test_a_client_that_leaves_frees_its_slots(body, server):
    with opened(server, body):
        wait_until(lambda: len(server.service) == body.get("n", 1))
    wait_until(lambda: not len(server.service))


def test_a_full_queue_gets_503_and_a_waiting_stream_gets_comments(server):
    with mock.patch.object(transport, "_QUIET", 0.01), opened(server, ENDLESS | {"n": 64}):
        wait_until(lambda: len(server.service) == 64)
        with opened(server, ENDLESS | {"n": 64, "stream": True}) as waiting:
            assert b":\n" in waiting.makefile("rb")
            response = post(server, CHAT, HI | {"n": 5})
            assert response.status_code == 503 and str(app.MAX_QUEUE) in response.json()["error"]["message"]
    assert post(server, CHAT, HI).status_code == 200


def test_requests_that_have_left_take_no_place_in_the_queue_of_generate(server):
    in_turn = ENDLESS | settings(typical_p=0.5)
    with opened(server, in_turn):
        for _ in range(3):
            wait_until(lambda: len(server.service) == 1)
            with opened(server, in_turn | {"n": 64}):
                wait_until(lambda: len(server.service) == 65)
    wait_until(lambda: not len(server.service))


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_health_tells_of_a_device_that_is_lost(activation, device):
    with service_of(device, 16, hidden_act=activation) as service, hosted(service, tokenizer()) as server:
        for is_usable in True, False:
            with (
                mock.patch.object(Runner, "step", side_effect=RuntimeError("lost")),
                mock.patch.object(InTurn, "_run", side_effect=RuntimeError("lost")),
                mock.patch.object(devices, "is_lost", return_value=not is_usable),
            ):
                assert post(server, CHAT, HI).status_code == 500
                wait_until(lambda: not len(service) and service.is_healthy == is_usable)  # noqa: B023
            assert server.http.get("/health").status_code == (200 if is_usable else 503)


def test_running_out_of_memory_is_an_error_of_the_request(server):
    with mock.patch.object(Runner, "read", side_effect=torch.OutOfMemoryError()):
        assert post(server, CHAT, HI).status_code == 503
        with pytest.raises(openai.APIError, match="no memory"):
            list(server.client.chat.completions.create(model=NAME, messages=HI["messages"], stream=True))
        assert [x.type for x in server.client.responses.create(model=NAME, input="a", stream=True)][-1][9:] == "failed"
    assert post(server, CHAT, HI).status_code == 200


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_the_end_of_the_context_on_the_plan_and_off_it(activation, device):
    with service_of(device, 16, hidden_act=activation) as service, hosted(service, tokenizer()) as server:
        assert bool(service.refusal) == (activation == "mish")
        body = {"prompt": "x" * 14, "max_tokens": 11, "ignore_eos": True, "logprobs": 1, "seed": 1}
        answer, again = (post(server, COMPLETIONS, body).json() for _ in range(2))
        assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (2, "length")
        assert again["choices"][0]["text"] == answer["choices"][0]["text"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 13
        constant = post(server, COMPLETIONS, {"prompt": "x"} | schema({"const": 42})).json()["choices"][0]
        assert (constant["text"], constant["finish_reason"]) == ("42", "stop")


def test_a_thousand_mixed_requests_leave_no_slot_taken_and_memory_flat(device):
    kinds = [
        (CHAT, {}),
        (CHAT, {"stream": True, "n": 2, "logprobs": True}),
        (CHAT, {"response_format": {"type": "json_object"}, "presence_penalty": 1}),
        (COMPLETIONS, {"stop": "e", "echo": True}),
        (RESPONSES, {"stream": True}),
    ]

    def send(number):
        chance = random.Random(number)
        text = "shared " * chance.randrange(4) + str(number)
        path, fields = chance.choice(kinds)
        fields = HI | fields | {"prompt" if path == COMPLETIONS else "input": text}
        fields["messages"] = [{"role": "user", "content": text}]
        if number % 5 == 0:
            path, body, _ = chance.choice([bad for bad in BAD if len(str(bad[1])) < 1000])
            assert post(server, path, body).status_code == 400
        elif number % 5 == 1:
            with opened(server, fields | {"max_tokens": 200}, path) as connection:
                connection.recv(chance.choice([0, 100]) * fields.get("stream", False))
        else:
            response = post(server, path, fields)
            assert response.status_code == 200 and '"error":{' not in response.text

    def settle(numbers):
        """The bytes of Python's objects and of the tensors, and the objects of requests that are still alive."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, numbers))
        wait_until(lambda: post(server, CHAT, HI).is_success and not len(service))
        gc.collect()
        objects = gc.get_objects()
        tensors = sum(x.nbytes for x in objects if type(x) is torch.Tensor and x.layout == torch.strided)
        alive = sum(type(x) in (Job, Exchange) for x in objects)
        del objects
        return tracemalloc.get_traced_memory()[0], tensors, alive

    with (
        mock.patch.object(encoding, "_MOST_REMEMBERED", 10_000),
        service_of(device, 256) as service,
        hosted(service, tokenizer()) as server,
    ):
        service.scheduler.runner.warm_up(4, 0)
        _, tensors, alive = settle(range(700))
        tracemalloc.start()
        try:
            before, after = settle(range(700, 800)), settle(range(800, 1000))
        finally:
            tracemalloc.stop()
        assert after[0] - before[0] < 100_000 and after[1] - tensors < 10_000 and after[2] <= alive + 4
        assert [passage.slot for passage in service.scheduler.prefixes.passages] == [None] * 8


def test_the_key_and_the_origins():
    with hosted(Scripted(tokenizer()), tokenizer(), key="secret", origins=["http://app.test"]) as server:
        with pytest.raises(openai.AuthenticationError):
            server.client.models.list()
        with client_for(server.client.base_url, "secret") as client:
            assert client.models.list().data
        assert server.http.get("/health").is_success and post(server, CHAT, HI).status_code == 401
        for origin, status in ("http://app.test", 200), ("http://other.test", 400):
            headers = {"origin": origin, "access-control-request-method": "POST"}
            response = server.http.options(CHAT, headers=headers | {"access-control-request-headers": "authorization"})
            assert response.status_code == status
            assert ("access-control-allow-origin" in response.headers) == (status == 200)


def test_a_web_page_cannot_post_a_form(server):
    headers = {"origin": "http://other.test", "content-type": "text/plain; json"}
    response = post(server, CHAT, HI, headers=headers)
    assert response.status_code == 415 and "access-control-allow-origin" not in response.headers


def test_a_suffix_is_filled_in_before_where_the_model_can():
    coder = byte_tokenizer("", "</s> <|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|file_sep|>")
    for own, expected in (coder, ("<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>", "b")), (tokenizer(), ("a", "bc")):
        with hosted(Scripted(own), own) as server:
            server.service.text = "b<|file_sep|>x" if own is coder else "b"
            text = server.client.completions.create(model=NAME, prompt="a", suffix="c").choices[0].text
            assert (own.decode(server.service.jobs[0].prompt), text) == expected


@needs_parser
def test_a_limit_inside_a_character_loses_only_that_one():
    with hosted(Scripted(tokenizer()), tokenizer()) as server:
        server.service.text = "aé日本"
        for fields in {}, _TOOLS:
            answers = [post(server, CHAT, HI | fields | {"max_tokens": count}).json() for count in range(3, 10)]
            texts = [answer["choices"][0]["message"]["content"] for answer in answers]
            assert texts == ["aé"] * 3 + ["aé日"] * 3 + ["aé日本"]
