"""The caller's processors, criteria, streamers and overrides see and change what they would with stock."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

import xpu_ops
from tests.decode.compare import STEPS, assert_close, assert_same_output, cache_of, padded, pair, replays, run
from tests.hf.tiny import VOCABULARY, tokens
from xpu_ops.hf.decoding import seams

pytestmark = pytest.mark.usefixtures("either_pace")


@pytest.fixture(scope="module", params=["llama", "mistral"])
def models(request, device):
    made = pair(request.param, device, **({"sliding_window": 12} if request.param == "mistral" else {}))
    run(made[1], padded(device))
    return made


class Streamer:
    def __init__(self, action):
        self.put = action

    def end(self):
        pass


def never(ids):
    return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)


def as_option(role, action):
    """Options under which `action()` runs once for each token."""
    if role == "streamer":
        return {"streamer": Streamer(lambda _: action())}
    if role == "criterion":
        return {"stopping_criteria": [lambda ids, scores, **_: (action(), never(ids))[1]]}
    return {"logits_processor": [lambda ids, scores: (action(), scores)[1]]}


each_role = pytest.mark.parametrize("role", ["processor", "criterion", "streamer"])


def assert_as_stock(models, inputs, make_options, least_steps=STEPS - 1):
    """`make_options(model)` gives each model objects of its own."""
    stock, model = models
    expected = run(stock, copy.deepcopy(inputs), **make_options(stock))
    with replays() as taken:
        got = run(model, copy.deepcopy(inputs), **make_options(model))
    assert len(taken) >= least_steps
    assert_same_output(got, expected)
    return got, expected


def own_cache(model):
    return {seams.cache_parameter(model): transformers.DynamicCache(config=model.config)}


def test_a_criterion_on_the_length_of_the_cache(models, device):
    def options(model):
        (cache,) = (given := own_cache(model)).values()
        return given | {"stopping_criteria": [lambda ids, _, **__: never(ids) | (cache.get_seq_length() >= 14)]}

    got, _ = assert_as_stock(models, padded(device), options, least_steps=5)
    assert got.sequences.shape[1] == 15


@each_role
def test_the_cache_is_up_to_date_for_each_token(role, models, device):
    seen = {model: [] for model in models}

    def options(model):
        (cache,) = (given := own_cache(model)).values()

        def look():
            if length := cache.get_seq_length():
                seen[model].append((length, cache.layers[-1].values.sum().item()))

        return given | as_option(role, look)

    assert_as_stock(models, padded(device), options)
    assert_close(*(torch.tensor(seen[model]) for model in models))


@pytest.mark.parametrize(
    ("role", "is_in_place"),
    [("processor", True), ("criterion", True), ("processor", False), ("criterion", False), ("streamer", False)],
)
def test_a_change_to_the_cache_takes_effect(role, is_in_place, models, device):
    def options(model):
        (cache,) = (given := own_cache(model)).values()

        def change():
            if cache.get_seq_length() in (11, 15):
                layer = cache.layers[0]
                layer.values = layer.values.mul_(-1) if is_in_place else -layer.values

        return given | as_option(role, change)

    assert_as_stock(models, padded(device), options)


@each_role
def test_a_change_to_a_later_warper_takes_effect(role, models, device):
    def options(_):
        warper = transformers.TemperatureLogitsWarper(1.0)
        own = as_option(role, lambda: setattr(warper, "temperature", warper.temperature * 0.8))
        return own | {"logits_processor": [*own.get("logits_processor", []), warper], "do_sample": True, "top_k": 9}

    assert_as_stock(models, padded(device), options)


@pytest.mark.parametrize("place", [-1, 2])
@pytest.mark.parametrize("role", ["processor", "criterion"])
def test_an_edit_of_the_ids_takes_effect(role, place, models, device):
    def edit(ids, scores, **_):
        ids[:, place] = (ids[:, place] + 7) % VOCABULARY
        return scores if role == "processor" else never(ids)

    name = "logits_processor" if role == "processor" else "stopping_criteria"
    assert_as_stock(models, padded(device), lambda _: {name: [edit], "repetition_penalty": 1.7})


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 20, "temperature": 0.8}], ids=["greedy", "drawn"])
@pytest.mark.parametrize(
    "change", [lambda x: x.double(), lambda x: x[:, :50], lambda x: x.bfloat16()], ids=["float64", "fewer", "bfloat16"]
)
def test_a_processor_that_returns_other_scores(change, options, models, device):
    options = options | {"logits_processor": [lambda ids, scores: change(scores.round(decimals=1))]}
    stop = run(models[0], padded(device), **options).sequences[0, 12].item()
    got, expected = assert_as_stock(models, padded(device), lambda _: options | {"eos_token_id": stop}, least_steps=3)
    assert got.scores[-1].dtype == expected.scores[-1].dtype


def test_a_warper_whose_code_is_replaced(models, device):
    with mock.patch.object(transformers.TemperatureLogitsWarper, "__call__", lambda self, ids, scores: scores.flip(-1)):
        assert_as_stock(models, padded(device), lambda _: {"do_sample": True, "temperature": 0.5})


def test_the_cache_is_contiguous_after_an_early_stop(models, device):
    stop = run(models[0], inputs := {"input_ids": tokens(1, 9, device)}).sequences[0, 13].item()
    for options in {"eos_token_id": stop}, {}:
        got, _ = assert_as_stock(models, inputs, lambda _, own=options: own, least_steps=1)
        assert got.sequences.shape[1] > 10
        layer = cache_of(got).layers[0]
        assert torch.equal(layer.keys.view(-1), layer.keys.flatten())
        saved = safetensors.torch.load(safetensors.torch.save({"keys": layer.keys, "values": layer.values}))
        assert torch.equal(saved["values"], layer.values.cpu())


@pytest.mark.parametrize("pad", [-1, VOCABULARY])
def test_a_pad_token_outside_the_vocabulary_matters_only_where_it_is_read(pad, models, device):
    inputs = padded(device, 2)
    free = run(models[0], inputs).sequences
    first = free[0, 10].item()
    options = {"eos_token_id": first, "pad_token_id": pad, "max_new_tokens": 3}
    got, _ = assert_as_stock(models, inputs, lambda _: options, least_steps=2)
    assert got.sequences[0, -1] == pad
    with pytest.raises(IndexError, match=f"generate: expected pad_token_id to be a token of the model.*got {pad}"):
        run(models[1], inputs, eos_token_id=first, pad_token_id=pad)
    xpu_ops.check_errors()


def test_a_criterions_verdict_is_on_its_way_before_the_next_step_is_queued(models, device):
    """Fetching it later would make the host wait for that step, and stream while the device idles."""
    order = []

    class Verdict(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in ("copy_", "tolist", "cpu", "item", "__bool__"):
                order.append(len(taken))
            return super().__torch_function__(function, types, args, kwargs)

    with replays() as taken:
        run(models[1], padded(device), stopping_criteria=[lambda ids, _, **__: never(ids).as_subclass(Verdict)])
    assert order == list(range(STEPS))


def test_a_processor_that_returns_one_row_for_all(models, device):
    options = {"logits_processor": [lambda ids, scores: scores[:1]], "eos_token_id": VOCABULARY - 1}
    assert_as_stock(models, padded(device), lambda _: options, least_steps=1)


def test_a_change_to_the_end_tokens_takes_effect(models, device):
    free = run(models[0], inputs := padded(device, 1)).sequences

    def options(_):
        criterion = transformers.EosTokenCriteria(0)
        ban = transformers.MinLengthLogitsProcessor(12, 0, device=device)

        def change():
            criterion.eos_token_id = free[0, 13:].clone()
            ban.eos_token_id.fill_(free[0, 10])

        return {
            "logits_processor": [*as_option("processor", change)["logits_processor"], ban],
            "stopping_criteria": [criterion],
        }

    assert_as_stock(models, inputs, options, least_steps=0)


@pytest.mark.parametrize("role", ["processor", "criterion"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.norm.register_forward_hook(lambda _, __, y: -y),
        lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
        lambda model: setattr(model.model.norm, "variance_epsilon", 9.0),
    ],
    ids=["hook", "weight", "setting"],
)
def test_a_change_to_the_model_takes_effect(change, role, device):
    def options(model):
        calls = itertools.count()
        return as_option(role, lambda: next(calls) == 4 and change(model))

    assert_as_stock(pair("llama", device), padded(device), options, least_steps=4)


def test_a_cache_whose_update_is_replaced(models, device):
    def options(model):
        (cache,) = (given := own_cache(model)).values()
        update = cache.update
        cache.update = lambda keys, values, *args, **kwargs: update(keys, -values, *args, **kwargs)
        return given

    assert_as_stock(models, padded(device), options, least_steps=0)


def clamped(stock_method):
    @functools.wraps(stock_method)
    def method(*args, **kwargs):
        inputs = stock_method(*args, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"].clamp(max=7)}

    return method


def forgetful(stock_method):
    @functools.wraps(stock_method)
    def method(*args, **kwargs):
        arguments = stock_method(*args, **kwargs)
        arguments["attention_mask"][:, -3] = 0
        return arguments

    return method


@pytest.mark.parametrize("where", ["instance", "class", "subclass"])
@pytest.mark.parametrize(
    ("name", "wrap"), [("prepare_inputs_for_generation", clamped), ("_update_model_kwargs_for_generation", forgetful)]
)
def test_a_model_that_overrides_a_method_of_the_loop(name, wrap, where, device, monkeypatch, caplog):
    stock, inputs = pair("llama", device)[0], padded(device, length=5)
    before, cls = run(stock, inputs), type(stock)
    if where == "subclass":
        stock.__class__ = type("Own", (cls,), {name: wrap(getattr(cls, name))})
    xpu_ops.patch(model := copy.deepcopy(stock))
    for owner in {"instance": (stock, model), "class": (cls,), "subclass": ()}[where]:
        monkeypatch.setattr(owner, name, wrap(getattr(owner, name)))
    with caplog.at_level("INFO", "xpu_ops"):
        got, expected = (run(each, inputs) for each in (model, stock))
    assert_same_output(got, expected)
    assert not torch.allclose(got.logits[-1], before.logits[-1], atol=1e-3)
    assert f"it overrides {name}" in caplog.text and xpu_ops.patch(model).decode.detail == f"it overrides {name}"
