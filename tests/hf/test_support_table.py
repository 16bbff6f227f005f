import pytest

from scripts import support_table
from xpu_ops.decode.plan import Plan
from xpu_ops.hf import rope


def test_rows_say_what_is_patched_and_why_not(device, tmp_path):
    page = tmp_path / "models.md"
    assert support_table.main(["llama", "gptj", "--device", str(device), "--output", str(page)]) == 0
    rows = page.read_text().splitlines()
    assert "| llama | **half** | **llama form** | **silu** | **table lookup** | **on the plan** |" in rows
    assert any(row.startswith("| gptj | **interleaved** |") and "`GPTJMLP`: it has no gate" in row for row in rows)


def test_a_wrong_kernel_fails_the_run(device, monkeypatch, capsys):
    rotate = rope.rotate
    monkeypatch.setattr(rope, "rotate", lambda q, k, cos, sin, **options: rotate(q, k, cos, -sin, **options))
    assert support_table.main(["llama", "--device", str(device)]) == 1
    assert "| llama | WRONG |" in capsys.readouterr().out


def test_a_wrong_plan_fails_the_run(device, monkeypatch, capsys):
    """The trial step keeps it from serving, which must not pass for a limit of the plan."""
    monkeypatch.setattr(Plan, "replay", lambda plan, _: plan.logits.zero_())
    assert support_table.main(["llama", "--device", str(device)]) == 1
    assert "llama: decoding" in capsys.readouterr().out


@pytest.mark.slow
def test_every_type_is_right_and_nine_in_ten_get_rope(device, tmp_path):
    assert support_table.main(["--device", str(device), "--output", str(tmp_path / "models.md")]) == 0
