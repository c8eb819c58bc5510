"""Users' files give the clean file's examples, or an error that names the file and the line."""

import csv
import io
import json
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parity.workloads.prepare import READERS, read_corpus
from parity.workloads.readers.polarity import clean

from parity.errors import UsageError
from parity.workloads.files import text
from parity.workloads.files.delimited import split_rows

HEADER = ["sentence1", "sentence2", "label"]
ROWS = [
    ['"We won , " he said', "Café prices rose; again…", 1],
    ["It is 5 o'clock, or so", 'She said " maybe', 0],
    ['"Quoted" start', 'ends with a quote"', 1],
    ["plain", "NA", 0],
]
EXAMPLES = [{"text": a, "pair": b, "label": label} for a, b, label in ROWS]


def read(workload, path, dataset=None):
    return read_corpus(workload, READERS[workload].locate(Path(path), dataset), seed=0)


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
    "utf-16 with no mark": ("tsv", GLUE.encode("utf-16-be")),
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
    Path("pairs.csv").write_text('label,sentence1,sentence2\n1,a,"opens\n0,b,c\n1,d,closes"\n0,e,"two\nlines"\n')
    corpus = read("mrpc", "pairs.csv")
    assert {example["pair"] for example in corpus.train + corpus.validation} == {'"opens', "c", 'closes"', "two\nlines"}
    assert "held out" in corpus.notices[0]


@given(
    st.lists(st.lists(st.text('ab ,;"é', min_size=1).map(str.strip).filter(bool), min_size=3, max_size=3)),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_reads_back(rows, delimiter):
    lines = as_csv(rows, delimiter=delimiter).split("\n")
    assert [cells for _, cells in split_rows(lines, 1, delimiter, 3)] == rows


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
        ("a.csv", b"PK\x03\x04", "Excel workbook"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read("mrpc", name)


def test_a_file_past_the_limit_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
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
    assert corpus == read("polarity", "table.csv")


def test_cleaning():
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
    assert read("polarity", real_data / "rt-polarity/utf8") == polarity
    small = read("kgt5", real_data, "codex-s")
    assert (*sizes(small), len(small.entities), small.notices) == (2 * 32888, 2 * 1827, 2034, [])
    assert sizes(read("kgt5", real_data, "codex-m")) == (2 * 185584, 2 * 10310)
