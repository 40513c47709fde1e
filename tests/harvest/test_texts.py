"""What `harvest` reads, and the windows that it makes of it."""

import csv
import gzip
import io
import json
import lzma
import os
import random
import threading

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from tests.shards.files import contents, load, refusal, save_dataset, save_splits
from tests.shards.marks import slow_except
from tests.tiny_model import with_tokenizer_settings
from vortex_rs import shards
from vortex_rs._harvest import files, texts
from vortex_rs._harvest.windows import Chunker

RECORDS = ["Naïve text,\nover two lines.", "short", "A\u2028separator, and 🌀. " * 3]
LINES = "".join(json.dumps({"id": 1, "text": x}, ensure_ascii=False) + "\n" for x in RECORDS)


def delimited(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("id", "text"), *enumerate(RECORDS)])
    return text.getvalue()


CSV, TSV = delimited(","), delimited("\t")
TABLE = pyarrow.table({"id": [1, 2, 3], "text": RECORDS})


def harvested(model, source, out, **options):
    shards.harvest(model, source, out, **{"layer": 0, "context": 16} | options)
    return contents(out)


@pytest.fixture(scope="module")
def clean(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("texts")
    for i, text in enumerate(RECORDS):
        (folder / f"{9 + i}.txt").write_bytes(text.encode())
    return harvested(tiny_model, folder, folder / "out")


def save_windows_texts(folder):
    folder.mkdir()
    for i, text in enumerate(RECORDS):
        (folder / f"{i}.TXT").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def save_two_tables(folder):
    folder.mkdir()
    pyarrow.parquet.write_table(TABLE[:1], folder / "2.parquet")
    pyarrow.parquet.write_table(TABLE[1:], folder / "10.parquet")


def tree(contents):
    def save(folder):
        for name, content in contents.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            make(folder / name, content.encode() if isinstance(content, str) else content)

    return save


FIRST, SECOND, THIRD = LINES.split("\n")[:3]
SOURCES = {
    "a.csv": CSV.encode(),
    "excel.csv": (CSV.replace(",\n", ",\r\n") + ",\r\n\r\n").encode("utf-8-sig"),
    "a.tsv.gz": gzip.compress(TSV.encode()),
    "records.txt": LINES.encode(),
    "table.txt": TSV.encode(),
    "no-suffix": LINES.encode(),
    "subfolders": tree(
        {
            "z.md": RECORDS[0],
            "9/deep/a.txt": RECORDS[1],
            "10/a.rst": RECORDS[2],
            "10/figure.png": b"\x89PNG",
            ".git/HEAD": "ref",
            "LICENSE": "MIT",
        }
    ),
    "mixed": tree(
        {
            "1.txt": RECORDS[0],
            "2.json": SECOND,
            "3.jsonl.zstd": pyarrow.compress(THIRD.encode(), "zstd", asbytes=True),
        }
    ),
    "described": tree(
        {"LICENSE.txt": "MIT", "README.md": "Data", "dataset_info.json": "{}", "train.jsonl": LINES}
    ),
    "readme-among-texts": tree(dict(zip(["README.md", "a.md", "b.md"], RECORDS, strict=True))),
    "inner-dataset": lambda path: save_dataset(path / "train", TABLE),
    "a.jsonl": LINES.encode(),
    "no-last-line-end.ndjson": LINES.rstrip("\n").encode(),
    "windows.jsonl": LINES.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.jsonl": LINES.replace("\n", "\r").encode(),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff").encode(),
    "blank-lines.jsonl": ("\n" + LINES.replace("\n", "\n \n\n")).encode(),
    "a.json.gz": gzip.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.parquet": lambda path: pyarrow.parquet.write_table(TABLE, path, row_group_size=2),
    "a.feather": lambda path: pyarrow.feather.write_feather(TABLE, path),
    "dataset": lambda p: save_dataset(p, TABLE),
    "one-split": lambda p: save_splits(p, TABLE),
    "windows-texts": save_windows_texts,
    "tables": save_two_tables,
}


def make(path, source):
    source(path) if callable(source) else path.write_bytes(source)
    return path


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_shards_of_text_files(tmp_path, tiny_model, clean, name):
    assert harvested(tiny_model, make(tmp_path / name, SOURCES[name]), tmp_path / "out") == clean


def test_records_with_no_text_are_counted(tmp_path, tiny_model, clean):
    lines = '{"id": 0}\n' + LINES.replace('"text"', '"body"') + '{"body": null}\n{"body": ""}'
    path = make(tmp_path / "a.jsonl", lines.encode())
    with pytest.warns(UserWarning, match="left out: 3, the first at line 1 of"):
        assert harvested(tiny_model, path, tmp_path / "out", column="body") == clean


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("a.txt", "text".encode("utf-16"), "is not UTF-8 text: it is UTF-16"),
        ("a.txt", "text".encode("utf-16-le"), "has NUL"),
        ("a.txt", "\nNaïve".encode("cp1252"), "line 2 has the byte 0xef"),
        ("a.jsonl", LINES.encode("utf-16"), "UTF-16"),
        ("a.jsonl", LINES.encode()[:-5], "line 3 is not JSON"),
        ("a.jsonl", b'{"id": 1}\n{"body": "x"}', "no column 'text'; choose among 'id', 'body'"),
        ("a.jsonl", b'{"text": "x"}\n{"text": ["x"]}', "'text' has type list in line 2"),
        ("a.jsonl", b'{"text": "\\ud83c"}', "line 1 has half of a Unicode"),
        ("a.jsonl", b'{"text": "x"}\n{"body": "y"}', "line 2 has no 'text', so its 'body' would"),
        ("a.jsonl", b'{"body": "y"}\n{"text": "x"}', "line 1 has no 'text', so its 'body' would"),
        ("a.txt", b'{"body": "y"}', "among 'body' with --column. It starts like jsonl; to read"),
        ("a.csv", b"id;text\n1;x", "among 'id;text' with --column. Line 1 was read as the header"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d', "the header has 2 cells, but line 4 has 3"),
        ("a.csv", b"id,text\n1,a\nb", "the header has 2 cells, but line 3 has 1"),
        ("a.csv", b'id,text\n1,"a\n2,b', "line 2 has unbalanced quotes"),
        ("a.tsv", b'id\ttext\n1\t"No" she said', "line 2 has unbalanced quotes"),
        ("a.csv", b"text,text\na,b", "several columns named 'text'"),
        ("a.csv", "text\nNaïve".encode("cp1252"), "line 2 has the byte 0xef"),
        ("a.jsonl.zstd", SOURCES["a.jsonl.zst"][:-9], "cannot be read"),
        ("data", tree({"a.txt": "x", "more/b.html": "y"}), "unknown format, which may hold"),
        ("data", tree({"LICENSE": "MIT"}), "there is no text in"),
        ("a.json", b'[{"text": "x"}]', "line 1 is a JSON array"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.txt.gz", b"not compressed", "cannot be read"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.parquet", lambda p: pyarrow.parquet.write_table(TABLE.drop("text"), p), "among 'id'"),
        ("data", lambda p: save_dataset(p, TABLE.drop("text")), "among 'id'"),
        ("data", lambda p: save_splits(p, TABLE, ("train", "test")), "Give the folder of a split"),
    ],
)
def test_faults_name_the_file_and_the_cause(tmp_path, tiny_model, name, source, cause):
    flags = ["--layer=1", "--context=8", "--out", tmp_path / "new" / "out"]
    line = refusal("harvest", tiny_model, make(tmp_path / name, source), *flags)
    assert cause in line and str(tmp_path / name) in line
    assert not (tmp_path / "new").exists()


def read(path, column=None, format=None):
    return ["".join(each) for each in texts.FileTexts(files.find([path], format), column, format)]


def test_a_format_overrides_names_and_contents(tmp_path, tiny_model, clean):
    assert read(make(tmp_path / "a.jsonl", LINES.encode()), format="text") == [LINES]
    assert read(make(tmp_path / "code", tree({"a.py": "x", "b/c": "y"})), format="text") == [*"xy"]
    source = make(tmp_path / "a.csv", TSV.encode())
    assert harvested(tiny_model, source, tmp_path / "out", format="tsv") == clean


@pytest.mark.parametrize("prose", ["text\nand more", "A text, a chat\nand more", "{braces}", "[1]"])
def test_prose_is_not_taken_for_records(tmp_path, prose):
    assert read(make(tmp_path / "a.txt", prose.encode())) == [prose]


def test_a_long_cell_is_read_and_the_callers_limit_stays(tmp_path):
    limit = csv.field_size_limit()
    path = make(tmp_path / "a.csv", b"body\n" + b"x" * (limit + 1))
    assert read(path, "body") == ["x" * (limit + 1)]
    assert csv.field_size_limit() == limit


def test_a_link_back_to_a_folder_is_not_followed(tmp_path):
    folder = make(tmp_path / "data", tree({"a.txt": "x", "inner/b.txt": "y"}))
    (folder / "inner" / "up").symlink_to(folder)
    assert read(folder) == ["x", "y"]


def real_tokens(folder):
    [found] = map(load, folder.iterdir())
    return found["token_ids"], found["attention_mask"]


def test_pack_joins_records_with_the_end_token(tmp_path, tiny_model):
    model = with_tokenizer_settings(tmp_path / "model", tiny_model, eos_token="~")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    harvested(model, make(tmp_path / "a.jsonl", LINES.encode()), tmp_path / "out", pack=True)
    ids, mask = real_tokens(tmp_path / "out")
    assert ids[:, 1:][mask[:, 1:]].tolist() == tokenizer("~".join(RECORDS))["input_ids"][1:]
    assert mask[:-1].all()


@pytest.mark.parametrize("budget", slow_except([1, 16, 17, 30, 36], 17))
def test_a_budget_is_exact_and_reads_no_further(tmp_path, tiny_model, budget):
    harvested(tiny_model, make(tmp_path / "a.jsonl", LINES.encode()), tmp_path / "whole")
    damaged = make(tmp_path / "b.jsonl", LINES.encode()[:-9])
    sources = [damaged, make(tmp_path / "c.parquet", b"")]
    harvested(tiny_model, sources, tmp_path / "some", max_tokens=budget)
    whole, some = (np.extract(*real_tokens(tmp_path / name)[::-1]) for name in ("whole", "some"))
    assert some.tolist() == whole[:budget].tolist()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", LINES), ("63", LINES), ("63", CSV), ("63", TSV)], ids=range(4)
)
def test_a_pipe_is_read_once(tmp_path, tiny_model, clean, monkeypatch, name, content):
    # So that the start, by which the format is told, ends within a record.
    monkeypatch.setattr(texts, "BLOCK", 21)
    os.mkfifo(pipe := tmp_path / name)
    threading.Thread(target=pipe.write_bytes, args=[content.encode()], daemon=True).start()
    assert harvested(tiny_model, pipe, tmp_path / "out") == clean


def trained(kind, text):
    models, splitters, trainers = tokenizers.models, tokenizers.pre_tokenizers, tokenizers.trainers
    model, splitter, trainer = {
        "bytes": (models.BPE(), splitters.ByteLevel(), trainers.BpeTrainer),
        "unsplit": (models.BPE(), splitters.Metaspace(split=False), trainers.BpeTrainer),
        "pieces": (models.WordPiece(), splitters.BertPreTokenizer(), trainers.WordPieceTrainer),
    }[kind]
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = splitter
    settings = trainer(vocab_size=150, special_tokens=["[UNK]"], show_progress=False)
    core.train_from_iterator([text[:3000], "a" * 40, "0123456789"], settings)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", ["bytes", "unsplit", "pieces"])
def test_blocks_give_the_tokens_of_the_whole_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(texts, "BLOCK", 1501)
    rng = random.Random(0)
    words = ["".join(rng.choices("abcde", k=rng.randint(1, 9))) for _ in range(200)]
    prose = "".join(rng.choice(words) + rng.choice([" ", " ", "  ", "\n\n"]) for _ in range(3000))
    text = prose + "a" * 5003 + " " * 4000 + prose.replace(" ", "") + "012" * 2000 + prose
    tokenizer, path = trained(kind, text), make(tmp_path / "a.txt", text.encode())
    windows = Chunker(tokenizer, 64, False, None).windows(texts.FileTexts([path], "text"))
    assert [token for window in windows for token in window] == tokenizer(text)["input_ids"]
