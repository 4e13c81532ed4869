import csv
import random
from pathlib import Path

import pytest

from sdekern.cli.prompts import read_prompts


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "a cat, asleep\ncafé"),
        ("p", "\ufeff a cat, asleep \r\n\r\n\t\r\ncafé\r\n"),
        ("p.txt", "a cat, asleep\rcafé\r"),
        ("p.csv", '"a cat, asleep"\ncafé\n'),
        ("p.CSV", 'My prompts\n\nid,Prompt\n1,"a cat, asleep"\n,\n2,café\n'),
        ("p.csv", "id;prompt\n1;a cat, asleep\n2;café\n"),
        ("p.csv", "Prompts;;\nid;prompt;kind\n1;a cat, asleep;pets\n2;café;places\n"),
        ("p.csv", 'Prompts,,\n,,\nid,kind,Caption\n1,pets,"a cat, asleep"\n2,places,café\n'),
        ("p.csv", "Prompts, second try;;\nid;prompt;kind\n1;a cat, asleep;pets\n2;café;places\n"),
        ("p.csv", "Prompts;;\nprompt;;\na cat, asleep;;\ncafé;;\n"),
        ("p.csv", "sep=;\nid;prompt\n1;a cat, asleep\n2;café\n"),
        ("p.csv", 'description\n"a cat, asleep"\ncafé\n'),
        ("p.csv", 'id,Description\n1,"a cat, asleep"\nid,Description\n2,café\n'),
        ("p.csv", 'text,prompt\nyes,"a cat, asleep"\nno,café\n'),
        ("p.csv", ',prompt\n0,"a cat,\nasleep"\n1,café\n'),
        ("p.csv", 'id, prompt\n1, "a cat, asleep"\n2, café\n'),
        ("p.csv", 'image id,text\n1,"a cat, asleep"\n2,café\n'),
        ("p.tsv", "Prompts\t\nid\ttext\n1\ta cat, asleep\n2\tcafé\n"),
        ("p.tsv", "Prompt\tCategory\na cat, asleep\tpets\ncafé\tplaces\n"),
        ("p.csv", 'Image prompt\n"a cat, asleep"\ncafé\n'),
        ("p.csv", "Image prompt;Description\na cat, asleep;first\ncafé;second\n"),
        ("p.csv", 'prompt_id,Negative prompt,imagePrompt\n1,blur,"a cat, asleep"\n2,,café\n'),
        ("p.csv", 'No,Midjourney prompt (English)\n1,"a cat, asleep"\n2,café\n'),
        ("p.txt", "Image prompt\na cat, asleep\ncafé\n"),
        ("p.txt", "\nPrompts:\n\na cat, asleep\ncafé\n"),
        ("p.txt", "id\tprompt\n1\ta cat, asleep\n2\tcafé\n"),
        ("p.ndjson", '{"prompt": "a cat, asleep"}\r\n{"image_prompt": "café"}\r\n'),
        ("p.json", '["a cat, asleep", "caf\\u00e9"]'),
        ("p.json", '{"prompts": [{"text": "a cat, asleep"}, {"text": "café"}]}'),
        ("p.jsonl", '{"id": 1, "caption": "a cat, asleep"}\n\n"café"\n'),
    ],
)
def test_supported_prompt_formats(name, text):
    Path(name).write_bytes(text.encode())
    assert read_prompts(Path(name)) == ["a cat, asleep", "café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b" \n\n", "holds no prompts"),
        ("p.txt", "café".encode("cp1252"), "Save it as UTF-8"),
        ("p.txt", "a cat".encode("utf-16-le"), "Save it as UTF-8"),
        ("p.csv", b"1,a cat\n", "Head the column"),
        ("p.csv", b"id\n1\n2\n", "mostly numbers"),
        ("p.csv", b'id,prompt\n1,"a cat\n2,a dog\n', "quote from line 2"),
        ("p.csv", b'prompt\n"a cat\na dog\n"a cow, asleep"\n', "quote from line 2"),
        ("p.tsv", b'id\tprompt\n1\ta dog\n2\t"a cat\n3\ta cow\n', "quote from line 3"),
        ("p.csv", b"id,prompt\n1,a cat, asleep\n", "has 3 cells"),
        ("p.csv", b"1,a red sign,text\n2,a cat asleep,photo\n", "Head the column"),
        ("p.csv", b"a red sign,text\na cat asleep,photo\n", "heading or data"),
        ("p.csv", b"a red sign;text\na cat asleep;photo\n", "heading or data"),
        ("p.csv", b"a red sign;text\na cat asleep;oil on canvas\n", "heading or data"),
        ("p.csv", b"a cat asleep,photo\na red sign,text\na dog,photo\n", "Head the column"),
        ("p.csv", b"a cat asleep;photo\na red sign;poster\n", "Head the column"),
        ("p.csv", b"Prompts;;\nid;sentence\n1;a cat asleep\n", "Head the column"),
        ("p.csv", b"sentence\na cat on a sofa\na red sign\n", "heading or a prompt"),
        ("p.csv", b"image_caption\na cat\na dog\n", "heading or a prompt"),
        ("p.csv", b"a sign,text\nthe cat,photo\n", "heading or data"),
        ("p.csv", b"a sign,caption\nthe cat,photo\n", "heading or data"),
        ("p.json", b"[1]", "neither a string"),
        ("p.jsonl", b'"a cat"\n\n{"prompt": "a dog"\n"a cow"\n', "line 3 is not valid JSON"),
        ("p.jsonl", b'"a cat"\n{"id": 2}\n', "line 2, .* neither a string"),
        ("p.json", b'{"prompt": "a cat"}\n{"prompt": "a dog"}\n', "line 2.*suffix .jsonl"),
        ("p.txt", b'{"prompt": "a cat"}\n{"prompt": "a dog"}\n', "contains JSON"),
        ("p.csv", b'[\n  "a cat",\n  "a dog"\n]\n', "contains JSON"),
        ("p.yaml", b"prompts:\n- a cat\n", "not supported"),
        ("p.csv", b"Scene description\na cat\na dog\n", "heading or a prompt"),
        ("p.txt", b"Midjourney prompts\na cat\na dog\n", "heading or a prompt"),
        ("p.csv", b"Image prompt,Video prompt\na cat,a dog\n", "both 'Image prompt' and"),
    ],
)
def test_prompts_that_cannot_be_read_are_reported(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_prompts(Path(name))


@pytest.mark.parametrize(
    "prompts",
    [["a cat", "text", "a dog"], ["cat", "dog"], ['a 12" record', "a cat; asleep", "a dog"]],
)
def test_a_column_without_a_heading_keeps_every_row(prompts):
    Path("p.csv").write_text("\n".join(prompts))
    assert read_prompts(Path("p.csv")) == prompts


@pytest.mark.parametrize(
    "first",
    [
        "a command prompt",
        "{red|blue} car",
        "[cat:dog:0.5] asleep",
        '"OPEN", a sign',
        "logo, text, text",
    ],
)
def test_a_first_line_that_only_resembles_a_heading_or_json_is_a_prompt(first):
    Path("p.txt").write_text(f"{first}\na dog\n")
    assert read_prompts(Path("p.txt")) == [first, "a dog"]


@pytest.mark.parametrize("seed", range(5))
def test_random_tables_round_trip(seed):
    rng = random.Random(seed)
    words = ["cat,", "dog;", '12"', "it's", "text,", "prompt;", "caption", "café", "sky"]
    for _ in range(40):
        prompts = [" ".join(["a", *rng.choices(words, k=4)]) for _ in range(rng.randint(1, 30))]
        header = [rng.choice(["prompt", "Image prompt", "Caption"]), "id", "Negative prompt"]
        rows = [header, *([prompt, n, "blur, noise"] for n, prompt in enumerate(prompts))]
        columns = rng.sample(range(3), 3) if rng.random() < 0.7 else [0]
        delimiter = rng.choice(",;\t") if len(columns) > 1 else ","
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        with open("p.csv", "w", newline="", encoding="utf-8-sig") as file:
            writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
            writer.writerows([row[column] for column in columns] for row in rows)
        assert read_prompts(Path("p.csv")) == prompts
