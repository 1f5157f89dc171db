import csv
import io
import json
import pprint
import random

import numpy as np
import pytest
from timm.data import ImageNetInfo

from cambium import CambiumError
from cambium.data import names
from cambium.data.label_lists import in_output_order, read_label_list

ANIMALS = ["cat", "dog", "eel"]


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="labels.txt", outputs=None):
        (tmp_path / name).write_bytes(content.encode())
        return read_label_list(tmp_path / name, outputs)

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        "dog,1\ncat,0\neel,2",
        "```csv\nid,name,count\n0, cat ,10\n1,dog,12\n2,eel,9\n```",
        "dog 1\ncat 0\neel 2",
        "dog: 1\ncat: 0\neel: 2",
        "dog, 1\ncat, 0\neel, 2",
        '"cat"\n"dog"\n"eel"',
        "'cat',\n'dog',\n'eel'",
        "cat,\ndog,\neel,\n",
        "cat, dog, eel\n",
        "0,cat,10\n1,dog,12\n2,eel,9",
        "0,cat,3\n1,dog,1\n2,eel,2",
        "0\tcat\t0.5\n1\tdog\t0.25\n2\teel\t0.25",
        "1. cat\n2. dog\n3. eel",
        "names:\n  0: cat\n  1: dog\n  2: eel",
        "label\ncat\ndog\neel",
        ",0\n0,cat\n1,dog\n2,eel",
        ",name,id\n0,dog,1\n1,cat,0\n2,eel,2",
        "name,photos\ncat,20\ndog,3\neel,1",
        "name,kind\ncat,pet\ndog,pet\neel,fish",
        "My classes\n\nid;kind;Class Name;\n0;pet;cat;\n1;pet;dog;\n2;fish;eel;\n;;;",
        "{0: 'cat',\n 1: 'dog',\n 2: 'eel'}",
        "classes = ['cat', 'dog', 'eel']",
        '{"dog": "1", "cat": "0", "eel": "2"}',
        '{"model_type": "vit", "id2label": {"1": "dog", "0": "cat", "2": "eel"}}',
        '{"tfjsVersion": "1.3.1", "labels": ["cat", "dog", "eel"], "imageSize": 224}',
    ],
)
def test_layouts_of_three_names(content, read):
    assert read(content, outputs=3) == ANIMALS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.txt", "\ufeff7 Up\r\n\r\n cola, light \r\n"),
        ("l.csv", "1;cola, light\n0;7 Up\n"),
        ("l.csv", "index,name\n0,7 Up\n1,cola, light"),
        ("l.csv", "1,7 Up\n2,cola, light"),
        ("l.csv", "cola, light,1\n7 Up,0"),
        ("l.txt", "1 7 Up\n2 cola, light"),
        ("l.JSON", json.dumps(["7 Up", "cola, light"])),
        ("l.json", json.dumps({"cola, light": 1, "7 Up": 0})),
        ("l.json", json.dumps({"1": "cola, light", "0": "7 Up"})),
    ],
)
def test_names_with_numbers_and_commas(name, content, read):
    assert read(content, name) == ["7 Up", "cola, light"]


@pytest.mark.parametrize(
    "labels",
    [
        ["Grade 0", "Grade 1", "Grade 2"],
        ["1 euro", "2 euro"],
        ["7 Up", "100 Plus"],
        ["Milk, 1L", "Juice, 2L"],
        ["Milk 1,5%", "Juice"],
        ["label", "cap", "bottle"],
        ["[none]", "cat", "[other]"],
        ["1", "0", "10"],
        ["n01440764", "n01443537"],
    ],
)
def test_names_that_only_resemble_a_layout_stay_whole(labels, read):
    assert read("\n".join(labels), outputs=len(labels)) == labels
    assert read("\n".join(f"{n} {name}" for n, name in enumerate(labels))) == labels


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cat,10\ndog,12", "10, 12 do not count the outputs"),
        ("0 cat\n2 dog\n3 eel", "0, 2, 3 do not count the outputs"),
        ("0,cat,pet\n1,eel,fish", "unclear which column has the names: 'cat', 'pet'"),
        ("name,photos\ncat,2\ndog,1", "whether the column 'photos' numbers"),
        ("0 cat\ndog\n2 eel", "'dog' has none"),
        ("cat,0\ndog,1\neel", "'eel' has none"),
        ("id,name,count\n0,,10\n1,,12", "unclear which column"),
        ('"big\ndog",1\ncat,0', "not closed"),
        ("0,cat,1\n1,dog,0", "Several columns"),
        ("0,cat\n1,milk,1L", "more cells"),
        ("cat\ndog\ncat", "'cat' more than once"),
        ("Cat\ncat", "only in letter case"),
        ('{"1": "rose", "2": "lily"}', "0 to 1"),
        ('["cat", null]', "not None"),
        ("{0: 'cat', 1: dog}", "neither valid JSON"),
        ("n02119789 1 kit_fox\nn02100735 2 English_setter", "by synset"),
    ],
)
def test_doubtful_lists_are_refused_with_the_cause(content, cause, read):
    with pytest.raises(CambiumError, match=f"labels.txt: .*{cause}"):
        read(content)


def test_imagenet_lists_keep_every_output(read, caplog):
    info = ImageNetInfo()
    synsets = info.label_names()
    long = [info.label_name_to_description(synset) for synset in synsets]
    long[134] = long[517] = "crane"
    short = [name.partition(",")[0] for name in long]
    index = {str(n): pair for n, pair in enumerate(zip(synsets, short, strict=True))}
    for content, expected in [
        ("\n".join(short), short),
        (json.dumps(index), short),
        ("\n".join(long), long),
        (pprint.pformat(dict(enumerate(long)), width=200), long),
        ("\n".join(map(" ".join, zip(synsets, long, strict=True))), long),
    ]:
        labels = read(content)
        assert len(set(map(names.key, labels))) == 1000
        assert [label.removesuffix(f" ({n})") for n, label in enumerate(labels)] == expected
        assert (labels[1], labels[134], labels[517]) == (expected[1], "crane (134)", "crane (517)")
    assert "'Cardigan (264)'" in caplog.text


@pytest.mark.parametrize("seed", range(30))
def test_any_table_that_csv_writes_gives_its_names(seed, read):
    rng = random.Random(seed)
    pool = ["cat", "7 Up", "Milk, 1L", "a,b", "a;b", '12" pizza', "Bär", "猫", "jack-o'-lantern"]
    labels = rng.sample(pool, rng.randint(2, len(pool)))
    rows = [{"id": n, "name": name, "count": 50 + n} for n, name in enumerate(labels)]
    columns = rng.sample(["id", "name", *rng.choice([[], ["count"]])], 2)
    columns += [key for key in ("id", "name") if key not in columns]
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    style = {"delimiter": rng.choice(",;\t"), "quoting": quoting}
    writer = csv.DictWriter(text, columns, extrasaction="ignore", **style)
    if rng.random() < 0.5:
        writer.writeheader()
    writer.writerows(rng.sample(rows, len(rows)))
    assert read(text.getvalue()) == labels


def test_labels_from_python():
    numbers = {"dog": np.int64(1), "cat": np.int64(0), "eel": np.int64(2)}
    for labels in (np.array(ANIMALS), numbers, dict.fromkeys(ANIMALS).keys()):
        assert in_output_order(labels) == ANIMALS
    assert in_output_order({"1": 0, "10": 1, "2": 2}) == ["1", "10", "2"]
    with pytest.raises(CambiumError, match="a list of names"):
        in_output_order(set(ANIMALS))
