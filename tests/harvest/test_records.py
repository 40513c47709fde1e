"""Records of token ids, chats, and the special tokens that a record has already."""

import csv
import json
import os
import threading

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import transformers

from tests.shards.files import contents, refusal, save_dataset
from tests.shards.marks import slow
from tests.tiny_model import with_tokenizer_settings
from vortex_rs import shards
from vortex_rs._harvest import run
from vortex_rs._harvest.texts import FileTexts
from vortex_rs._harvest.windows import Chunker

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "{{ m.role[0] }}:{{ m.content }};{% endfor %}"
)
HELLO = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TOOLS = [[{"name": "f"}], [{"about": "g"}], []]
# What the template makes of HELLO with each of TOOLS.
TEXTS = ['[{"name": "f"}]u:Hi;a:Hello;', '[{"about": "g"}]u:Hi;a:Hello;', "u:Hi;a:Hello;"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("chat") / "model"
    settings = {"eos_token": "~", "pad_token": "_", "chat_template": TEMPLATE}
    return with_tokenizer_settings(folder, tiny_model, **settings)


@pytest.fixture
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def save_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def save_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])


def save_pipe(path, rows):
    if not hasattr(os, "mkfifo"):
        pytest.skip("needs named pipes")
    os.mkfifo(path)
    threading.Thread(target=save_lines, args=[path, rows], daemon=True).start()


table = pyarrow.Table.from_pylist
CONTAINERS = {
    "a.jsonl": save_lines,
    "a.csv": save_csv,
    "pipe": save_pipe,
    "a.parquet": lambda path, rows: pyarrow.parquet.write_table(table(rows), path),
    "a.arrow": lambda path, rows: pyarrow.feather.write_feather(table(rows), path),
    "dataset": lambda path, rows: save_dataset(path, table(rows)),
}


def rows_of(kind, tokenizer):
    if kind == "chat":
        return [{"messages": HELLO, "tools": tools} for tools in TOOLS]
    return [dict(tokenizer(text, padding="max_length", max_length=40)) for text in TEXTS]


@pytest.fixture(scope="module")
def from_text(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("text")
    path = save_lines(folder / "a.jsonl", [{"text": text} for text in TEXTS])
    for pack in (False, True):
        shards.harvest(model, path, folder / str(pack), layer=1, context=16, pack=pack)
    return {pack: contents(folder / str(pack)) for pack in (False, True)}


@pytest.mark.parametrize("kind", ["ids", "chat"])
@pytest.mark.parametrize(
    ("name", "pack"),
    [
        *((name, False) if name == "a.csv" else slow(name, False) for name in CONTAINERS),
        ("a.jsonl", True),
    ],
)
def test_records_give_the_shards_of_their_text(
    tmp_path, model, tokenizer, from_text, kind, name, pack
):
    CONTAINERS[name](tmp_path / name, rows_of(kind, tokenizer))
    shards.harvest(model, tmp_path / name, tmp_path / "out", layer=1, context=16, pack=pack)
    assert contents(tmp_path / "out") == from_text[pack]


@pytest.mark.parametrize("kind", ["ids", "chat"])
def test_records_resume(tmp_path, model, tokenizer, monkeypatch, kind):
    monkeypatch.setattr(run, "_SHARD_TOKENS", 16)
    source, out = save_lines(tmp_path / "a.jsonl", rows_of(kind, tokenizer)), tmp_path / "out"
    paths = shards.harvest(model, source, out, layer=1, context=16, batch_size=1, pack=True)
    whole, _ = contents(out), paths[-1].unlink()
    shards.harvest(model, source, out, layer=1, context=16, batch_size=1, pack=True)
    assert len(paths) > 1 and contents(out) == whole


@pytest.fixture
def windows(tmp_path, tokenizer):
    """The windows of some rows, as text. A string in `input_ids` stands for its tokens."""

    def cut(*rows, pack=False, context=99, column=None, tokenizer=tokenizer):
        def encoded(name, value):
            is_ids = name.endswith("input_ids") and isinstance(value, str)
            return tokenizer.encode(value, add_special_tokens=False) if is_ids else value

        rows = [{name: encoded(name, value) for name, value in row.items()} for row in rows]
        records = FileTexts([save_lines(tmp_path / "a.jsonl", rows)], column)
        found = Chunker(tokenizer, context, pack, None, 257).windows(records)
        return ["".join(tokenizer.convert_ids_to_tokens(window)) for window in found]

    return cut


@pytest.mark.parametrize("column", ["text", "input_ids"])
def test_special_tokens_are_not_doubled(tmp_path, tiny_model, windows, column):
    def cut(*texts, **options):
        return windows(*({column: text} for text in texts), **options)

    assert cut("<s>ab~", "<s><s>c", "d", "<s>") == ["<s>ab~", "<s>c", "<s>d"]
    assert cut("<s>ab<s>c<s>", context=3) == ["<s>ab", "<s>c<s>"]
    assert cut("<s>a~", "b", "<s>", "~c~", "~d", pack=True) == ["<s>a~b~c~d"]
    both = with_tokenizer_settings(tmp_path / "m", tiny_model, "<s> $A ~", eos_token="~")
    both = transformers.AutoTokenizer.from_pretrained(both)
    assert cut("<s>abc~", "d", context=4, tokenizer=both) == ["<s>ab~", "<s>c~", "<s>d~"]


@pytest.mark.parametrize(
    ("row", "want"),
    [
        ({"input_ids": "xxabx", "attention_mask": [0, 0, 1, 1, 0]}, ["ab"]),
        ({"input_ids": "a__", "attention_mask": [True, True, False]}, ["a_"]),
        ({"input_ids": "ab", "attention_mask": [[1.0, 0.0]], "token_type_ids": [0, 0]}, ["a"]),
        ({"input_ids": "ab", "attention_mask": [0, 0]}, []),
        ({"input_ids": "__a_b__"}, ["a_b"]),
        ({"input_ids": "ab~~~"}, ["ab~"]),
        ({"input_ids": "abcde", "position_ids": [0, 1, 0, 1, 2]}, ["ab", "cde"]),
        ({"input_ids": "abcde", "seq_lengths": [4, 1], "labels": [1]}, ["abcd", "e"]),
        ({"text": "a", "messages": HELLO, "input_ids": "b", "attention_mask": [0]}, ["a"]),
        ({"text": None, "messages": HELLO, "input_ids": "b"}, ["u:Hi;a:Hello;"]),
        ({"messages": HELLO[:1], "system": "Obey"}, ["s:Obey;u:Hi;"]),
        ({"messages": HELLO[:1], "chat_template_kwargs": {"mood": "!"}}, ["!u:Hi;"]),
        ({"messages": [{"role": "user", "content": [{"text": "a"}, {"text": "b"}]}]}, ["u:ab;"]),
    ],
)
def test_the_fields_of_a_row_are_used(windows, row, want):
    assert windows(row) == [f"<s>{text}" for text in want]


def test_a_chosen_column_is_known_by_its_values(windows):
    row = {"text": "a", "chat": HELLO[:1], "messages": "[b]", "chosen_input_ids": "cd"}
    row |= {"chosen_attention_mask": [1, 0], "attention_mask": [1]}
    found = [windows(row, column=name) for name in ("chat", "messages", "chosen_input_ids")]
    assert found == [["<s>u:Hi;"], ["<s>[b]"], ["<s>c"]]


def test_a_template_decides_on_special_tokens_and_has_a_fixed_date(windows, tokenizer):
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}{{ messages[0].content }}"
    assert windows({"messages": HELLO[:1]}) == ["2025-01-01Hi"]


CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 257]}, "the token id 257, but the model's vocabulary is 0 to 256"),
        ({"input_ids": [1, -100]}, "the token id -100"),
        ({"input_ids": [1, 2.5]}, "other than a list of integers in 'input_ids'"),
        ({"input_ids": [True]}, "other than a list of integers in 'input_ids'"),
        ({"input_ids": "ab", "attention_mask": [1]}, "2 token ids, but 1 in its attention_mask"),
        ({"input_ids": "ab", "attention_mask": [1, 2]}, "other than 0 and 1"),
        ({"input_ids": "ab", "token_type_ids": [0, 1]}, "'token_type_ids' beside 'input_ids'"),
        ({"input_ids": "ab", "position_ids": [5, 6]}, "do not count up from 0"),
        ({"input_ids": "ab", "seq_lengths": [1]}, r"its seq_lengths are \[1\]"),
        ({"messages": str(HELLO)}, "a string in 'messages' that is not JSON"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, "no string in 'role'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "part that is not text"),
        ({"messages": HELLO, "images": ["a.png"]}, "'images' beside 'messages'"),
        ({"messages": HELLO, "documents": [{"text": "a"}]}, "'documents', which the chat template"),
        ({"messages": [{"role": "human", "content": "Hi"}]}, "the role 'human', which the chat"),
        ({"messages": [*HELLO, CALL]}, "'tool_calls', which the chat template"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "a different system"),
    ],
)
def test_a_row_that_cannot_be_used_whole_is_refused(windows, row, cause):
    with pytest.raises(ValueError, match=f"a.jsonl: line 2 .*{cause}"):
        windows({"text": "a"}, row)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages }}", "has 'tools', which the chat template of .* leaves out"),
        ("{{ raise_exception('Roles must alternate') }}", "is refused by .*: Roles must alternate"),
    ],
)
def test_a_template_that_does_not_take_a_chat(windows, tokenizer, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=f"line 1 {cause}"):
        windows({"messages": HELLO, "tools": TOOLS[0]})


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"messages": HELLO}, "has no chat template"), ({"input_ids": [257]}, "is 0 to 256")],
)
def test_a_refusal_leaves_nothing(tmp_path, tiny_model, row, cause):
    source, out = save_lines(tmp_path / "a.jsonl", [row]), tmp_path / "out"
    assert cause in refusal("harvest", tiny_model, source, "--layer=1", "--context=8", "--out", out)
    assert not out.exists()
