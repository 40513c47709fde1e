"""`harvest` of records that come from Python, and not from files."""

import io
import itertools
import json
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.harvest.test_records import HELLO, TEMPLATE, save_lines
from tests.shards.files import contents, load
from tests.shards.marks import slow
from tests.tiny_model import with_tokenizer_settings
from vortex_rs import shards
from vortex_rs._harvest import run
from vortex_rs._harvest.corpus import open_corpus

OPTIONS = {"layer": 1, "context": 16, "batch_size": 2}
TEXTS = [f"Record number {i}." for i in range(5)]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    Path("docs/One of many. Or not.").write_text("in a file")
    Path("a.txt").write_text("in a file")


@pytest.fixture(scope="module")
def model(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("chat") / "model"
    return with_tokenizer_settings(folder, tiny_model, chat_template=TEMPLATE)


def read(given, column=None, format=None):
    return ["".join(each) for each in open_corpus(given, column, format)]


def test_items_give_the_shards_of_a_file(model):
    rows = [
        {"text": "A text that is longer than a window.", "id": 1},
        {"text": "short"},
        {"messages": HELLO, "tools": [{"name": "f"}]},
        {"messages": HELLO},
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 0]},
        {"input_ids": [8, 9]},
    ]
    items = [
        types.MappingProxyType(rows[0]),
        "short",
        {"text": None, "messages": tuple(HELLO), "tools": [{"name": "f", "about": None}]},
        HELLO,
        {"input_ids": torch.tensor([[5, 6, 7]]), "attention_mask": np.array([True, True, False])},
        np.array([8, 9]),
    ]
    shards.harvest(model, save_lines(Path("a.jsonl"), rows), "file", **OPTIONS)
    shards.harvest(model, iter(items), "items", **OPTIONS)
    assert contents(Path("items")) == contents(Path("file"))


@pytest.mark.slow
def test_a_streaming_dataset(model):
    datasets = pytest.importorskip("datasets")
    rows = [{"text": text, "messages": None} for text in TEXTS]
    path = save_lines(Path("a.jsonl"), [*rows, {"text": None, "messages": HELLO}])
    shards.harvest(model, path, "file", **OPTIONS)
    splits = datasets.load_dataset("json", data_files=str(path), streaming=True, cache_dir="cache")
    whole = datasets.Dataset.from_list(list(splits["train"]))
    for name, given in (("streamed", splits["train"]), ("whole", whole)):
        shards.harvest(model, given, name, **OPTIONS)
        assert contents(Path(name)) == contents(Path("file"))
    assert read(whole["text"]) == TEXTS
    with pytest.raises(TypeError, match="one split"):
        read(splits)


@pytest.mark.parametrize("pack", [False, slow(True)])
def test_an_endless_generator_is_read_no_further_than_the_limit(tmp_path, tiny_model, pack):
    model = with_tokenizer_settings(tmp_path / "m", tiny_model, eos_token="~")
    endless = (f"Record {i}." for i in itertools.count())
    [path] = shards.harvest(model, endless, "out", max_tokens=25, pack=pack, **OPTIONS)
    assert load(path)["attention_mask"].sum() == 25
    assert next(endless) == "Record 3."


@pytest.mark.parametrize("fault", [{"layer": 9}, {"context": 1}, {"out": "docs"}])
def test_a_refused_call_takes_nothing_from_a_generator(tiny_model, fault):
    Path("docs/old.npy").touch()
    texts = iter(TEXTS)
    with pytest.raises(ValueError, match=r"layer is 9|context is 1|would be mixed"):
        shards.harvest(tiny_model, texts, **OPTIONS | {"out": "out"} | fault)
    assert list(texts) == TEXTS


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello."],
        ["four words are enough"],
        ["two\nlines"],
        ["你好。"],
        ["word", "https://example.org/a.html", "It is prose.", "docs", "."],
        ["x" * 5000],
        [f"text {i}" for i in range(100)],
    ],
)
def test_strings_that_are_texts(texts):
    assert read(texts) == read(iter(texts)) == read(np.array(texts)) == texts


@pytest.mark.parametrize("paths", [["a.txt"], ["docs/One of many. Or not.", Path("a.txt")]])
def test_strings_that_are_paths(paths):
    assert read(paths) == read(iter(paths)) == ["in a file"] * len(paths)


@pytest.mark.parametrize(
    "missing",
    [
        "A single string is always a path.",
        ["corpsu.jsonl"],
        ["corpus"],
        ["My Big Corpus", "../"],
        ["Pride and Prejudice by Austen.txt"],
        ["all of my old books/volume one"],
        ["a.txt", "It is prose."],
        ["b.txt", "a.txt"],
        [f"wiki_{i}" for i in range(200)],
        [f"chapter {i}.md" for i in range(200)],
        map(str, itertools.count()),
    ],
)
def test_a_missing_path_is_not_taken_for_a_text(missing):
    with pytest.raises(FileNotFoundError):
        read(missing)


def test_the_error_for_an_unclear_string_gives_the_way_out():
    with pytest.raises(FileNotFoundError, match=r'given as \[{"text": …}\].*hello'):
        read(["hello"])
    assert read([{"text": "hello"}, {"text": "a.txt"}]) == ["hello", "a.txt"]


class Table(list):
    """Iterates as a pandas DataFrame does."""

    iterrows = None


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ([], {}, "texts is empty"),
        (3, {}, "texts is a int"),
        (b"a.txt", {}, "texts is a bytes"),
        ({"What do you think?": ["Much."]}, {}, "items are its keys"),
        (Table(["What do you think?"]), {}, "columns' names"),
        (io.StringIO("A line."), {}, "open file"),
        (["It is prose.", "a.txt"], {}, "both records and the path a.txt"),
        (["It is prose.", Path("docs")], {}, "both records and the path docs"),
        (["a.txt", {"text": "a"}], {}, "both paths and a dict"),
        ([json.dumps({"text": "It is a line of JSON."})], {}, "json.loads"),
        ([TEXTS], {}, "item 0 is a list of strings"),
        ([{"text": TEXTS}], {}, "'text' has type list in item 0"),
        (["It is prose.", float("nan")], {}, "item 1 is a float"),
        ([{"body": "a"}], {}, "no column 'text'; choose among 'body'"),
        ([{"text": "a"}, {"body": "b"}], {}, "item 1 has no 'text', so its 'body' would be lost"),
        (TEXTS, {"column": "body"}, "has no columns"),
        (TEXTS, {"format": "csv"}, "holds records"),
    ],
)
def test_bad_input(given, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        read(given, **options)


def test_empty_items_are_counted():
    corpus = open_corpus(["", "It is prose.", None, {"text": ""}], None, None)
    assert len(list(corpus)) == corpus.share_read == 1
    assert corpus.warning == "empty records were left out: 3, the first at item 0 of texts"


@pytest.mark.slow
def test_only_the_same_records_resume(tiny_model, monkeypatch):
    def dropped_connection():
        yield from TEXTS[:4]
        raise ConnectionError

    monkeypatch.setattr(run, "_SHARD_TOKENS", 32)
    with pytest.raises(ConnectionError):
        shards.harvest(tiny_model, dropped_connection(), "out", **OPTIONS)
    before = contents(Path("out"))
    assert len(list(Path("out").glob("shard-*"))) == 2
    for other in (TEXTS[::-1], TEXTS[4:], TEXTS[:2], [*TEXTS[:3], "Another one.", TEXTS[4]]):
        with pytest.raises(ValueError, match="different texts"):
            shards.harvest(tiny_model, iter(other), "out", **OPTIONS)
        assert contents(Path("out")) == before
    shards.harvest(tiny_model, iter(TEXTS), "out", **OPTIONS)
    shards.harvest(tiny_model, TEXTS, "whole", **OPTIONS)
    assert contents(Path("out")) == contents(Path("whole"))
