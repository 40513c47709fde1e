import numpy as np
import pytest
import torch
import transformers

from tests.shards.files import command, load, refusal
from vortex_rs import shards
from vortex_rs.shards._harvest import run as _harvest

TEXT = "Naïve text,\nover two lines. " * 12


def test_shards_hold_the_models_states_and_its_rotary_base(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(_harvest, "_SHARD_BYTES", 5000)
    monkeypatch.setattr(_harvest, "_BLOCK", 50)
    text, out, atlas = tmp_path / "a.txt", tmp_path / "out", tmp_path / "atlas"
    text.write_text(TEXT, "utf-8")
    flags = ["--layer=1", "--context=20", "--batch-size=3", "--out", out]
    assert len(command("harvest", tiny_model, text, *flags)["written"]) > 1
    parts = [load(path) for path in sorted(out.iterdir())]
    x, ids, mask = (
        np.concatenate([part[name] for part in parts])
        for name in ("activations", "token_ids", "attention_mask")
    )
    whole = transformers.AutoTokenizer.from_pretrained(tiny_model)(TEXT)["input_ids"]
    assert (ids[:, 1:][mask[:, 1:]].tolist(), ids[:, 0].any()) == (whole[1:], False)
    model = transformers.AutoModel.from_pretrained(tiny_model)
    want = model(torch.from_numpy(ids), output_hidden_states=True).hidden_states[1].detach()
    np.testing.assert_allclose(x[mask], want[mask], atol=1e-6)

    assert shards.fit(out).config.rope_base == shards.recorded_rope_base(out) == 500
    assert command("fit", out, "--out", atlas, "--ridge=1")["config"]["rope_base"] == 500
    assert command("fit", out, "--out", atlas, "--rope-base=7")["config"]["rope_base"] == 7
    assert "would be mixed" in refusal("harvest", tiny_model, text, *flags)


def test_a_windows_text_file_gives_the_same_tokens(tmp_path, tiny_model):
    found = []
    for name, content in {"plain": TEXT, "windows": "\ufeff" + TEXT.replace("\n", "\r\n")}.items():
        (tmp_path / f"{name}.txt").write_bytes(content.encode())
        paths = (tmp_path / f"{name}.txt", tmp_path / name)
        [shard] = shards.harvest(tiny_model, *paths, layer=0, context=32, dtype="bfloat16")
        found.append(load(shard)["token_ids"])
    assert np.array_equal(*found)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (TEXT.encode("utf-16"), [], "a.txt is not UTF-8"),
        ("ascii".encode("utf-16-le"), [], "a.txt has NUL"),
        (b"", [], "no text in"),
        (b"text", ["--layer=4"], "hidden states 0 to 3"),
        (b"text", ["--context=257"], "only 256 positions"),
        (b"text", ["--context=1"], "special tokens"),
        (b"text", ["--device=abacus"], "device is 'abacus'"),
    ],
)
def test_bad_input(tmp_path, tiny_model, content, flags, cause):
    (tmp_path / "a.txt").write_bytes(content)
    given = ["--layer=1", "--context=8", "--out", tmp_path / "out", *flags]
    assert cause in refusal("harvest", tiny_model, tmp_path, *given)
    assert not (tmp_path / "out").exists()


def test_a_base_for_each_type_of_layer():
    config = transformers.Gemma3TextConfig(num_hidden_layers=6)
    assert [_harvest._rope_base(config, layer) for layer in (0, 5, 6)] == [1e4, 1e4, 1e6]
    assert _harvest._rope_base(transformers.GPT2Config(), 1) is None
