"""Users' files give the clean file's examples, or an error that names the file and the line."""

import csv
import io
import json
import re
import tracemalloc
from pathlib import Path

import datasets
import pytest
from conftest import recipe_options
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.errors import UsageError
from parity.workloads.options import instantiate, make_recipe
from parity.workloads.polarity import clean
from parity.workloads.text.files import MAX_FILE_BYTES, Reading, split_rows
from parity.workloads.text.tables import read_table

HEADER = ["sentence1", "sentence2", "label"]
ROWS = [
    ['"We won , " he said', "Café prices rose; again…", 1],
    ["It is 5 o'clock, or so", 'She said " maybe', 0],
    ['"Quoted" start', 'ends with a quote"', 1],
    ["plain", "NA", 0],
]
EXAMPLES = [{"text": a, "pair": b, "label": label} for a, b, label in ROWS]


def read(name, path, **options):
    workload = instantiate(name, make_recipe(name, recipe_options(seed=0, **options), "cpu"))
    return workload.corpus(workload.locate(Path(path)))


def everything(corpus):
    return sorted(corpus.train + corpus.validation, key=str)


def as_csv(rows=ROWS, header=HEADER, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


GLUE = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n" + "".join(f"{y}\t1\t2\t{a}\t{b}\n" for a, b, y in ROWS)
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FORMS = {
    "glue": ("tsv", GLUE.encode()),
    "mark and crlf": ("tsv", GLUE.replace("\n", "\r\n").encode("utf-8-sig")),
    "old mac": ("csv", as_csv(lineterminator="\r").encode()),
    "utf-16": ("txt", as_csv(delimiter="\t", lineterminator="\r\n").encode("utf-16")),
    "utf-32": ("tsv", GLUE.encode("utf-32")),
    "cp1252": ("csv", as_csv().encode("cp1252")),
    "semicolons": ("csv", ("sep=;\n" + as_csv(delimiter=";")).encode()),
    "all quoted": ("csv", as_csv(quoting=csv.QUOTE_ALL).encode()),
    "title": ("csv", ("Pairs, with a label\n\n" + as_csv()).encode()),
    "header case": ("csv", as_csv(header=[" Sentence 1", "SENTENCE2 ", "Label"]).encode()),
    "blank rows": ("csv", as_csv([ROWS[0], [], ["", "", ""], *ROWS[1:], []]).encode()),
    "float labels": ("csv", as_csv([[a, b, float(y)] for a, b, y in ROWS]).encode()),
    "extra columns": ("csv", as_csv([[n, *row, ""] for n, row in enumerate(ROWS)], ["", *HEADER, ""]).encode()),
    "unseen differences": ("csv", as_csv().replace("It is", "It\xa0is").replace("é", "e\u0301").encode()),
    "json lines": ("jsonl", "\r\n\r\n".join(map(json.dumps, RECORDS)).encode("utf-8-sig")),
    "json array": ("json", json.dumps(RECORDS, indent=1).encode()),
    "json in an object": ("json", json.dumps({"version": 1, "data": RECORDS}, indent=1).encode()),
    "the same on one line": ("json", json.dumps({"rows": RECORDS}).encode()),
    "a delimiter after each row": ("csv", as_csv([[*row, ""] for row in ROWS]).encode()),
    "spaces round delimiters": ("csv", as_csv(quoting=csv.QUOTE_ALL).replace('","', '" , "').encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it(form):
    suffix, content = FORMS[form]
    (folder := Path("mes données 2")).mkdir()
    for split in ("Train", "dev"):
        (folder / f"{split}.{suffix}").write_bytes(content)
    corpus = read("mrpc", folder)
    assert corpus.train == corpus.validation == EXAMPLES


def test_parquet_shards_and_saved_data_sets():
    table = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=table, validation=table).save_to_disk("saved")
    for name, rows in {
        "train-00000-of-00002": [0, 1],
        "train-00001-of-00002": [2, 3],
        "validation-00000-of-00001": range(4),
    }.items():
        table.select(rows).to_parquet(f"glue/mrpc/{name}.parquet")
    for folder in ("saved", "glue"):
        assert read("mrpc", folder).train == read("mrpc", folder).validation == EXAMPLES
    Path("glue/mrpc/train-00001-of-00002.parquet").unlink()
    with pytest.raises(UsageError, match="1 of 2 train shards"):
        read("mrpc", "glue")


def test_stray_quotes_swallow_no_row():
    Path("pairs.csv").write_text('label,sentence1,sentence2\n1,a,"opens\n0,b,c\n1,5" nail,"x, y"\n0,e,"two\nlines"\n')
    corpus = read("mrpc", "pairs.csv")
    assert {example["pair"] for example in everything(corpus)} == {'"opens', "c", "x, y", "two\nlines"}
    assert ["held out" in notice for notice in corpus.notices] == [True]


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ('"ab","Hi" he said,0', ["ab", '"Hi" he said', "0"]),
        ('"a, b","Hi" he said,0', ["a, b", '"Hi" he said', "0"]),
        ('"a, ""b"" , c" ,1', ['a, "b" , c', "1"]),
    ],
)
def test_a_stray_quote_leaves_the_other_cells_alone(line, cells):
    assert list(split_rows(line, 0, ",")) == [(1, cells)]


def test_one_json_row_is_not_taken_for_a_wrapper():
    Path("a.jsonl").write_text(json.dumps({"text": "a", "spans": [{"text": "x"}]}))
    assert [row.text("text") for row in read_table(Reading(), Path("a.jsonl"), {"text": []})] == ["a"]


def test_a_cell_whose_lines_look_like_rows_is_one_cell_with_a_notice():
    Path("pairs.csv").write_text('label,sentence1,sentence2\n1,"a, b\n\n0,c, d",e\n0,f,g\n')
    corpus = read("mrpc", "pairs.csv")
    assert [example["text"] for example in everything(corpus)] == ["a, b\n\n0,c, d", "f"]
    assert "line 2: quotes join 2 lines" in corpus.notices[0]


@settings(max_examples=500)
@given(
    st.lists(st.lists(st.text('a1 ,;|\t"é\n\r\\', max_size=6), min_size=3, max_size=3), max_size=4),
    st.sampled_from(",;|\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, rows, delimiter, quoting):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(as_csv(rows, delimiter=delimiter, quoting=quoting, lineterminator="\r\n").encode())
    tidied = [[re.sub("\r\r\n|\r\n?", "\n", cell).strip() for cell in row] for row in rows]
    assert [cells for _, cells in split_rows(Reading().text(path), 0, delimiter)] == [HEADER, *filter(any, tidied)]


@pytest.mark.parametrize(
    ("encoding", "word"), [("shift_jis", "映画"), ("gbk", "电影"), ("cp1251", "кино"), ("utf-16-be", "Café")]
)
def test_another_encoding_is_read_when_named_and_never_in_silence(encoding, word):
    Path("pairs.csv").write_bytes(as_csv([[word, "b", 1]] * 2).encode(encoding))
    assert {example["text"] for example in everything(read("mrpc", "pairs.csv", encoding=encoding))} == {word}
    try:
        told = read("mrpc", "pairs.csv").notices[0]
    except UsageError as error:
        told = str(error)
    assert "--encoding" in told
    for wrong in ("ascii", "no-such", "rot13"):
        with pytest.raises(UsageError, match=f"--encoding {wrong}"):
            read("mrpc", "pairs.csv", encoding=wrong)


@pytest.mark.parametrize("form", ["parquet", "saved"])
@pytest.mark.parametrize(
    ("names", "first", "noticed"),
    [(["positive", "negative"], 1, 0), (["neg", "pos"], 0, 0), (["positive", "other"], 1, 0), (["x", "y"], 0, 1)],
)
def test_class_names_decide(form, names, first, noticed):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    table = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 1]}, features)
    (table.to_parquet if form == "parquet" else table.save_to_disk)(f"table.{form}")
    corpus = read("polarity", f"table.{form}")
    assert ([example["label"] for example in everything(corpus)], len(corpus.notices)) == ([first, 1 - first], noticed)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 626168\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html>\n<html><body>Sign in</body></html>\n", "a web page"),
        ('<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "a web page"),
        ("404: Not Found", "error message"),
        ("Invalid username or password.\n", "has 1 line, and rt-polarity.neg has 300"),
    ],
)
def test_a_failed_download_is_not_trained_on(content, message):
    Path("rt-polarity.pos").write_text(content)
    Path("rt-polarity.neg").write_text("dull\n" * 300)
    with pytest.raises(UsageError, match=message):
        read("polarity", ".")


@pytest.mark.parametrize(
    ("header", "known"),
    [("", True), ("source\trelation\ttarget\n", True), ("Subjekt\tPrädikat\tObjekt\n", False), ("0\t1\t2\n", False)],
)
def test_a_header_is_never_a_triple(header, known):
    for split in ("train", "valid"):
        Path(f"{split}.txt").write_text(header + "".join(f"a{n}\tlikes\tb{n}\n" for n in range(9)))
    if known:
        assert len(read("kgt5", ".").train) == 18
    else:
        with pytest.raises(UsageError, match="line 1: this looks like a header"):
            read("kgt5", ".")


def test_reading_takes_little_more_memory_than_the_examples():
    Path("pairs.tsv").write_text(GLUE + "".join(f"1\t{n}\t2\t{'a ' * 55}é\t{'b ' * 55}\n" for n in range(5000)))
    read("mrpc", "pairs.tsv")  # For its imports.
    tracemalloc.start()
    try:
        read("mrpc", "pairs.tsv")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * Path("pairs.tsv").stat().st_size


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"", r"a.csv, line 1: the file is empty"),
        ("a.csv", b"sentence1,sentence2,label\n", "no rows"),
        ("a.csv", b"sentence1,label\na,1\n", "line 1: no column named sentence2"),
        ("a.csv", b"sentence1,sentence2,label,Label\na,b,1,0\n", "more than one column"),
        ("a.csv", b"sentence1,sentence2,label\na,b,1\n\na,b,2\n", "line 4: the label is '2'"),
        ("a.csv", b"sentence1,sentence2,label\na,b,0.5\n", "line 2: the label"),
        ("a.csv", b"sentence1,sentence2,label\na,,1\n", "line 2: sentence2 is empty"),
        ("a.csv", b"sentence1,sentence2,label\na,b\n", "line 2: 2 cells"),
        ("a.csv", b"label,sentence1,sentence2\n1,a,b,c\n", "line 2: 4 cells"),
        ("a.csv", b"label,sentence1,sentence2,\n1,a,b,c\n", "line 2: 4 cells"),
        ("a.jsonl", b'{"sentence1": "a", "sentence2": "b", "label": 1}\n{"sentence1": \n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"sentence1": "a", "sentence2": "b", "label": null}', "line 1: label is empty"),
        ("a.parquet", b"PAR1 and no more", "cannot read a.parquet"),
        ("a.csv", b"label,sentence1,sentence2,note\n1,a,b,\n1,Hello, world,Hi there,\n", "line 3: 5 cells"),
        ("a.csv", b'label,sentence1,sentence2\n1,"a\nb",c\n2,a,b\n', "line 4: the label"),
        ("a.tsv", GLUE.encode("utf-16-be"), "--encoding utf-16-le or utf-16-be"),
        ("a.json", json.dumps({name: [1, 0] for name in HEADER}).encode(), "no one list of rows"),
        ("a.json", json.dumps({"train": RECORDS, "dev": RECORDS}).encode(), "no one list of rows"),
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read("mrpc", name)


def test_a_file_past_the_limit_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(UsageError, match="up to 2 GiB"):
        read("mrpc", "huge.csv")


def test_polarity_gives_one_split_from_any_format():
    good, bad = [f"fine… film {n}" for n in range(11)], [f"isn't it dull? {n}" for n in range(11)]
    for end, lines in (("pos", good), ("neg", bad)):
        Path(f"rt-polarity.{end}").write_bytes("\n".join(lines).encode("cp1252"))
    mixed = [row for pair in zip(bad, good, strict=True) for row in zip(pair, ("neg", "Positive"), strict=True)]
    Path("table.csv").write_text(as_csv(mixed, ["text", "label"]))
    corpus = read("polarity", ".")
    assert (len(corpus.train), len(corpus.validation)) == (19, 3)
    table = read("polarity", "table.csv")
    assert (table.train, table.validation, table.notices) == (corpus.train, corpus.validation, [])


def test_cleaning():
    assert {clean(f"isn{mark}t") for mark in "'\u2019\u02bc\u2018\xb4"} == {"is n't"}
    assert clean("a \u2018direct") == "a direct"
    assert clean("It's  GREAT (isn't it?), we'd `say`--100%!") == "it 's great ( is n't it ? ) , we 'd `say` 100 !"


def test_a_graph_in_each_layout():
    triples = Path("repo/data/triples/codex-s")
    for folder in (triples, Path("repo/data/entities/en"), Path("repo/data/relations/en"), Path("kgt5")):
        folder.mkdir(parents=True)
    for split, content in {"train": "Q1\tP1\tQ2\n", "valid": "Q1\tP1\tQ3\n", "test": "Q1\tP1\tQ4\n"}.items():
        (triples / f"{split}.txt").write_text(content)
    Path("repo/data/entities/en/entities.json").write_text(json.dumps({f"Q{n}": {"label": f"n{n}"} for n in (1, 2, 3)}))
    Path("repo/data/relations/en/relations.json").write_text('{"P1": {"label": "likes"}}')
    corpus = read("kgt5", "repo")
    assert corpus.train == [
        {"text": "predict tail: n1 | likes |", "answer": "n2"},
        {"text": "predict head: n2 | likes |", "answer": "n1"},
    ]
    assert [[corpus.entities[n] for n in answers] for answers in corpus.answers] == [["n3", "n2", "Q4"], ["n1"]]
    assert corpus.notices == ["1 entity ids have no label, and stand for themselves."]

    for split, examples in (("train", corpus.train), ("valid", corpus.validation)):
        Path(f"kgt5/{split}.txt").write_text(
            "".join(f"{example['text']}\t{example['answer']}\n" for example in examples)
        )
    Path("kgt5/entity_strings.txt").write_text("n9\nn1\nn2\nn3\n")
    own = read("kgt5", "kgt5")
    assert (own.train, own.validation, own.entities) == (corpus.train, corpus.validation, ["n9", "n1", "n2", "n3"])

    (triples / "train.txt").write_text("Q1\tP1\tQ2\nQ1\tP1\n")
    with pytest.raises(UsageError, match=r"train\.txt, line 2"):
        read("kgt5", "repo")


@pytest.mark.real_data
def test_the_real_files(real_data):
    def sizes(corpus):
        return len(corpus.train), len(corpus.validation)

    mrpc, polarity = read("mrpc", real_data), read("polarity", real_data)
    assert sizes(mrpc) == (3668, 408)
    for name in ("msr_paraphrase_train.txt", "dev_ids.tsv"):
        Path(name).symlink_to(real_data / "mrpc" / name)
    assert read("mrpc", ".") == mrpc
    assert sizes(polarity) == (9595, 1067)
    assert sum(example["label"] for example in polarity.train + polarity.validation) == 5331
    assert read("polarity", real_data / "rt-polarity/utf8").train == polarity.train
    small = read("kgt5", real_data, dataset="codex-s")
    assert (*sizes(small), len(small.entities), small.notices) == (2 * 32888, 2 * 1827, 2034, [])
    assert sizes(read("kgt5", real_data, dataset="codex-m")) == (2 * 185584, 2 * 10310)
