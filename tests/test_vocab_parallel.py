import copy
import datetime

import pytest
import torch
import torch.distributed as dist

import xpu_ops
from tests.support import raises_index_error, same_bits

ROWS, WIDTH, PADDING = 11, 8, 7  # two ranks hold 6 and 5 rows


def train(module, device):
    generator = torch.Generator().manual_seed(0)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for highest in ROWS, 3, ROWS:  # in the second step no id is in the last shard
        ids = torch.randint(highest, (4, 9), generator=generator).to(device)
        optimizer.zero_grad()
        loss = (module(ids) - ids[..., None]).square().mean()
        loss.backward()
        optimizer.step()
    return loss


def run_rank(rank, store, device):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    torch.manual_seed(0)
    whole = torch.nn.Embedding(ROWS, WIDTH, PADDING)
    torch.manual_seed(0)
    sharded = xpu_ops.VocabParallelEmbedding(ROWS, WIDTH, PADDING, group=dist.new_group([0, 1]))
    own = slice(sharded.start_index, sharded.end_index)
    assert own == (slice(0, 6), slice(6, 11))[rank] and same_bits(sharded.weight, whole.weight[own])

    torch.nn.init.normal_(whole.weight)
    sharded.load_state_dict(whole.state_dict())
    pretrained = xpu_ops.VocabParallelEmbedding.from_pretrained(whole.weight, False, PADDING)
    expected = train(whole.to(device), device)
    for module in copy.deepcopy(sharded).to(device), pretrained.to(device):
        torch.testing.assert_close(train(module, device), expected)
        torch.testing.assert_close(module.weight, whole.weight[own])
        module.load_state_dict(module.state_dict())
    with raises_index_error(r"expected ids in \[0, 11\), got 11"):
        pretrained(torch.tensor([ROWS], device=device))

    lone_row = xpu_ops.VocabParallelEmbedding.from_pretrained(whole.weight[:1])  # the second rank holds nothing
    assert same_bits(lone_row(torch.tensor([0], device=device)), whole.weight[:1])
    dist.destroy_process_group()


def test_two_processes_train_as_one(tmp_path, device):
    if device.type == "xpu":
        pytest.skip("gloo takes no xpu tensors")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", device), nprocs=2)


def test_one_process_holds_the_whole_table(device):
    module = xpu_ops.VocabParallelEmbedding(ROWS, WIDTH, -1).to(device)
    assert same_bits(module(torch.arange(ROWS, device=device)), module.weight)
    assert module.padding_idx == ROWS - 1 and not module.weight[-1].any() and module.weight[:-1].all()
    with pytest.raises(RuntimeError, match="size mismatch"):
        module.load_state_dict({"weight": torch.zeros(ROWS + 1, WIDTH)})
