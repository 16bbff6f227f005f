"""Any sequence of calls leaves a model computing what its stock twin does, with a report that is true.

The twin never meets xpu_ops. Where the model is quantised, the twin gets the rounded values.
"""

import copy
import io
import sys
import tempfile
from collections import Counter

import pytest
import torch
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import xpu_ops
from tests.decode.compare import all_drafts, assert_close, assert_same_output, model_calls, padded, replays, run
from tests.decode.models import MODELS, stock_model
from tests.decode.test_callers_code import own_cache
from tests.hf.tiny import tiny_model, tokens
from tests.support import count_launches
from tests.weights.support import low_bit_layers
from xpu_ops.hf.swap import form_of
from xpu_ops.weights.experts import LowBitExperts

peft = pytest.importorskip("peft")

DENSE = {"llama": {"tie_word_embeddings": True}, "gemma3_text": {"sliding_window": 4}}
FEED_FORWARD = ("mlp", "feed_forward", "block_sparse_moe")
CALLS = [{}, {"do_sample": True, "top_k": 20, "repetition_penalty": 1.3}]


def inner(model):
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def low_bit_weights(model):
    """Each one's module and key."""
    found = {(name, "weight") for name in low_bit_layers(model)}
    experts = {name: module for name, module in model.named_modules() if isinstance(module, LowBitExperts)}
    return found | {(name, key) for name, module in experts.items() for key in module.stacks()}


class Twins(RuleBasedStateMachine):
    device: torch.device
    family: str
    is_patched = False

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        self.folder.cleanup()
        if self.is_patched and not any(sys.exc_info()):
            self.generate({}, 3)

    @initialize(is_patched=st.sampled_from([True, False]))
    def start(self, is_patched):
        if self.family in DENSE:
            self.twin = tiny_model(self.family, **DENSE[self.family]).to(self.device)
        else:
            self.twin = stock_model(self.family, self.device)
        self.twin.generation_config.eos_token_id = None
        self.model, self.is_patched = copy.deepcopy(self.twin), False
        if is_patched:
            self.patch()

    @property
    def both(self):
        return self.model, self.twin

    @property
    def has_adapter(self):
        return isinstance(self.twin, peft.PeftModel)

    @rule()
    def patch(self):
        xpu_ops.patch(self.model)
        self.is_patched = True

    @rule()
    def unpatch(self):
        xpu_ops.unpatch(self.model)
        self.is_patched = False

    @rule(bits=st.sampled_from([4, 8]), skip=st.sampled_from([(), "mlp", "lm_head"]))
    def quantize(self, bits, skip):
        before = low_bit_weights(self.model)
        if skip == "mlp":
            skip = next(name for name in FEED_FORWARD if hasattr(inner(self.model).model.layers[0], name))
        try:
            xpu_ops.quantize(self.model, bits, skip=skip)
        except ValueError as error:
            assert before and "bits already" in str(error)
        else:
            self.is_patched = True
        self.take_rounding(low_bit_weights(self.model) - before)

    def take_rounding(self, names):
        for name, key in names:
            rounded, original = (getattr(each.get_submodule(name), key) for each in self.both)
            assert (rounded - original).norm() < 0.15 * original.norm()
            original.data.copy_(rounded)

    @rule()
    def dequantize(self):
        assert not low_bit_weights(xpu_ops.dequantize(self.model))

    @rule(options=st.sampled_from(CALLS), batch_size=st.sampled_from([1, 3]))
    def generate(self, options, batch_size):
        inputs, options = padded(self.device, batch_size), options | {"max_new_tokens": 4}
        with replays() as taken, model_calls(self.model) as forwards:
            got = run(self.model, inputs, **options)
        assert_same_output(got, run(self.twin, inputs, **options))
        is_planned = len(taken) >= 3 and len(forwards) == 1
        assert self.is_patched or not taken
        if self.is_patched:
            report = xpu_ops.patch(self.model)
            assert bool(report.decode) == is_planned, report
            assert is_planned, report

    @precondition(lambda self: self.is_patched)
    @rule(options=st.sampled_from(CALLS), drafter=st.sampled_from(["lookup", "itself", "twin"]))
    def generate_with_drafts(self, options, drafter):
        inputs, options = {"input_ids": tokens(1, 4, self.device).repeat(1, 2)}, options | {"max_new_tokens": 6}
        drafts = {"assistant_model": inner(self.model if drafter == "itself" else self.twin)}
        drafts = {"prompt_lookup_num_tokens": 3} if drafter == "lookup" else drafts
        drafts |= own_cache(inner(self.model))  # for drafts, transformers 4 would make one with no window
        with all_drafts() as steps, model_calls(self.model) as forwards:
            got = run(self.model, inputs, **options, **drafts)
        assert_same_output(got, run(self.twin, inputs, **options))
        assert len(forwards) == 1 and (steps or drafter == "lookup")

    @rule(through=st.sampled_from(["cpu", torch.float64]))
    def to(self, through):
        for each in self.both:
            each.to(through).to(self.device, torch.float32)

    @rule()
    def deepcopy(self):
        self.model = copy.deepcopy(self.model)

    @rule()
    def pickle(self):
        torch.save(self.model, file := io.BytesIO())
        self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)

    @precondition(lambda self: not self.has_adapter)
    @rule(size=st.sampled_from(["1GB", "60KB"]), bits=st.sampled_from([None, 4]))
    def save_and_load(self, size, bits):
        """Always to the one folder, over whatever was there."""
        bits = None if low_bit_layers(self.model) else bits
        if not (self.is_patched or low_bit_layers(self.model)):
            self.folder.cleanup()  # stock's own save would leave a stale single file beside its shards
        self.model.save_pretrained(self.folder.name, max_shard_size=size)
        self.model, self.is_patched = xpu_ops.load(self.folder.name, bits=bits, device=self.device), True
        self.take_rounding(low_bit_weights(self.model) if bits else ())

    @rule(number=st.integers(0, 99), factor=st.sampled_from([0.5, -1.0]))
    def edit_a_weight(self, number, factor):
        tensors = dict(self.model.named_parameters())
        tensors |= {name: x for name, x in self.model.named_buffers() if name.endswith("embed_scale")}
        name = sorted(tensors)[number % len(tensors)]
        for each in self.both:
            module, _, key = name.rpartition(".")
            getattr(each.get_submodule(module), key).data.mul_(factor)
        if name.endswith("embed_scale"):  # which a checkpoint does not hold
            self.generate({}, 1)
            for each in self.both:
                each.get_buffer(name).data.div_(factor)

    @precondition(lambda self: not self.has_adapter)
    @rule()
    def add_an_adapter(self):
        def adapted(model):
            torch.manual_seed(0)
            options = {"r": 4, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False}
            return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()

        self.model, self.twin = map(adapted, self.both)

    @precondition(lambda self: self.has_adapter)
    @rule(is_on=st.booleans())
    def switch_the_adapter(self, is_on):
        for each in self.both:
            each.base_model.enable_adapter_layers() if is_on else each.base_model.disable_adapter_layers()

    @precondition(lambda self: self.has_adapter)
    @rule()
    def merge_the_adapter(self):
        if any(name.endswith("base_layer") for name in low_bit_layers(self.model)):
            with pytest.raises(RuntimeError, match=r"xpu_ops\.dequantize"):
                self.model.merge_adapter()
            self.dequantize()
        self.model, self.twin = (each.merge_and_unload() for each in self.both)

    @invariant()
    def the_logits_agree_and_the_kernels_run_as_reported(self):
        ids = tokens(device=self.device)
        with torch.no_grad(), count_launches() as launches:
            assert_close(self.model(input_ids=ids).logits, self.twin(input_ids=ids).logits)
        forms = [form_of(module) for module in self.model.modules()]
        assert any(forms) == self.is_patched == bool(launches["rope"])
        if self.is_patched:
            report = xpu_ops.patch(self.model)
            assert forms == [form_of(module) for module in self.model.modules()], "patch had work left to do"
            patched = Counter(entry.op for entry in report.patched)
            if self.family.startswith("gemma4"):  # which rotates its keys apart, where it has its own
                patched["rope"] += sum(name.endswith(".k_proj") for name, _ in self.model.named_modules())
            assert all(launches[op] == patched[op] for op in ("rope", "rms_norm")), report
            low_bit = {entry.name for entry in report.patched if entry.op == "weights"}
            assert low_bit == {name for name, _ in low_bit_weights(self.model)}
            assert "not found" not in str(report), report
            tables = [module for module in self.model.modules() if isinstance(module, nn.Embedding)]
            sorted_rows = 2 * len(low_bit - low_bit_layers(self.model).keys())  # into the experts' order, and back
            assert launches["embedding"] == sum(type(x.weight) is nn.Parameter for x in tables) + sorted_rows


@pytest.mark.parametrize("times", [1, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", [*DENSE, *MODELS])
def test_any_sequence_of_calls(family, times, device):
    """Each family has sequences of its own."""
    if family in MODELS:
        stock_model(family, device)  # which may skip
    machine = seed(family)(type("Twins", (Twins,), {"device": device, "family": family}))
    # Shrinking would take many minutes, and a sequence is short enough to read.
    examples = times * (17 if family in DENSE else 4)
    options = settings(max_examples=examples, stateful_step_count=16, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=options)
