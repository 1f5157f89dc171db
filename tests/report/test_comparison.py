import copy
import csv
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import SMALL, TINY, digits, renamed
from PIL import Image

import cambium
from cambium import CambiumError
from cambium.data.view import PILOT_VIEW
from cambium.report.comparison import figures, page, runs
from cambium.report.comparison.runs import comparisons
from cambium.report.comparison.table import ComparisonTable

AWKWARD = ["<script>alert(1)</script>", "=1+1", r"$\frac$ & 50%_#", "_plain"]


@pytest.fixture(scope="module")
def real():
    """The content of one results.json."""
    data = renamed(digits(range(4)), *AWKWARD)
    result = cambium.run(
        method="l2p", data=data, settings={"epochs": 1}, **SMALL | {"image_size": 32}
    )
    return json.loads(result.to_json())


@pytest.fixture
def write(real, tmp_path):
    def written(method, finals, seeds=(1, 2, 3), **settings):
        for seed, final in zip(seeds, finals, strict=False):
            content = copy.deepcopy(real) | {"final_accuracy": final, "forgetting": 100 - final}
            content["stages"][-1]["top1"] = final
            content["settings"] |= {"method": method, "seed": seed} | settings
            folder = tmp_path / "runs" / str(len(list(tmp_path.glob("runs/*"))))
            folder.mkdir(parents=True)
            (folder / "results.json").write_text(json.dumps(content))
        return tmp_path / "runs"

    return written


def tables(folder, baseline=None):
    found = comparisons(runs.find_results([folder]))
    return list(map(ComparisonTable.of, found, page._baselines(found, baseline)))


def column(table, heading):
    (found,) = (each for each in table.columns if each.heading == heading)
    return [(cell.text, cell.place) if cell.place else cell.text for cell in found.cells]


def test_a_run_records_its_costs_confusions_and_prompt_usage(real):
    wrong = round(real["stages"][-1]["test_images"] * (1 - real["final_accuracy"] / 100))
    assert sum(count for *_, count in real["confusions"]) == wrong > 0
    assert real["parameters"] == 10 * 5 * 192 + 10 * 192 + 4 * 193 == real["stored_bytes"] / 4
    np.testing.assert_allclose(np.sum(real["prompt_usage"], 1), [100, 100], 1e-5)
    settings = {"memory_per_class": 3, "epochs": 0}
    assert (
        cambium.run(method="icarl", data=digits(range(4)), settings=settings, **TINY).exemplars
        == 12
    )


def test_means_deviations_places_and_paired_differences(write):
    write("a", [60, 70, 80])
    write("b", [61, 72, 83, 0], seeds=(1, 2, 3, 4))
    (table,) = tables(write("c", [10, 20, 30]), "a")
    assert column(table, "Method") == ["b", "a", "c"]
    assert column(table, "Final") == [("72.00 ± 11.00", 1), ("70.00 ± 10.00", 2), "20.00 ± 10.00"]
    assert column(table, "Forgetting")[0] == ("28.00 ± 11.00", 1)
    assert column(table, "Δ Final") == ["+2.00 ± 1.00", "–", "−50.00 ± 0.00"]
    assert "Left out, since other rows lack their seeds: 1 run." in table.notes
    assert "| **72.00 ± 11.00** |" in table.markdown()
    assert r"\underline{70.00 $\pm$ 10.00}" in table.latex()
    assert list(csv.DictReader(table.csv().splitlines()))[2]["final_difference"] == "-50.0"


def test_the_curve_is_the_mean_and_its_band_one_deviation(write):
    axes = figures.accuracy(
        comparisons(runs.find_results([write("a", [60, 70, 80])]))[0].rows
    ).axes[0]
    band = axes.collections[0].get_paths()[0].vertices
    assert axes.lines[0].get_xydata()[-1].tolist() == [4, 70]
    assert set(band[band[:, 0] == 4, 1]) == {60, 80}


def test_unequal_conditions_are_marked_and_other_protocols_get_their_own_table(write, real):
    s = real["settings"]
    write("a", [90] * 3)
    write("a", [80] * 3, hyperparameters=s["hyperparameters"] | {"lr": 5})
    write("b", [70] * 3, backbone=s["backbone"] | {"fingerprint": "other"})
    write("c", [60] * 3, view=s["view"] | {"resize": 99})
    write("d", [50] * 3, class_order=s["class_order"][::-1])
    write("a", [40], stage_sizes=[3, 1])
    first, *others = tables(write("a", [30], data=s["data"] | {"fingerprint": "other"}))
    assert column(first, "Method") == ["a lr=0.01", "a lr=5", "b [a]", "c [b]", "d [c]"]
    assert [note[:20] for note in first.notes if note[0] == "["] == [
        "[a] Another backbone",
        "[b] Another preproce",
        "[c] Another set of c",
    ]
    assert [column(table, "Final") for table in others] == [["40.00"], ["30.00"]]


def test_a_published_figure_stands_only_beside_its_own_protocol(write, real):
    s, vit = real["settings"], "vit_base_patch16_224.augreg_in21k_ft_in1k"
    cifar = {"name": "data/CIFAR-100", "train_images": 50_000, "test_images": 10_000}
    same = {"data": s["data"] | cifar, "stage_sizes": [10] * 10, "view": PILOT_VIEW.model_dump()}
    same["backbone"] = s["backbone"] | {"architecture": {"name": vit}}
    write("simplecil", [90], **same)
    write("simplecil", [80], **same | {"view": s["view"]})
    (table,) = tables(write("simplecil", [70], **same | {"backbone": s["backbone"]}))
    assert column(table, "Published") == ["82.31 / 76.21", "–", "–"]


def test_bad_requests_name_the_cause(write, tmp_path):
    folder = write("a", [1])
    with pytest.raises(CambiumError, match="No row is called 'b'"):
        cambium.write_report(folder, out=tmp_path / "out", baseline="b")
    with pytest.raises(CambiumError, match="no finished run in"):
        cambium.write_report(folder, tmp_path / "missing", out=tmp_path / "out")
    (folder / "0/results.json").write_text("[1]")
    with pytest.raises(CambiumError, match="not a Cambium result"):
        cambium.write_report(folder, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


class Elements(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_has_every_file_keeps_names_as_text_and_opens_in_a_browser(write, cli, tmp_path):
    for name in AWKWARD:
        folder = write(name, [50, 60])
    assert cli("report", folder, "--baseline", "=1+1")[0] == 0
    (section,) = (path for path in (tmp_path / "report").iterdir() if path.is_dir())
    drawn = {
        f"{draw.__name__}.{end}" for draw in page.FIGURES.values() for end in ("png", "svg", "pdf")
    }
    assert {path.name for path in section.iterdir()} == drawn | {
        "table.md",
        "table.tex",
        "table.csv",
    }
    assert "\n'=1+1," in (section / "table.csv").read_text()
    assert r"\$\textbackslash{}frac\$ \& 50\%\_\#" in (section / "table.tex").read_text()
    assert not re.search(r"(?<!\\)<script", (section / "table.md").read_text())
    html = tmp_path / "report/report.html"
    found = Elements(html.read_text("utf-8"))
    assert "script" not in found.tags
    assert {*AWKWARD} <= {*found.text}
    assert [link[:5] for link in found.links] == ["data:"] * len(page.FIGURES)
    if not (browser := shutil.which("chromium")):
        pytest.skip("The page is checked in Chromium, which is not installed.")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'browser'}", "--window-size=1100,1000"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    shot = tmp_path / "page.png"
    subprocess.run(
        [browser, *flags, f"--screenshot={shot}", html.as_uri()], check=True, timeout=120
    )
    pixels = np.array(Image.open(shot).convert("RGB"))
    assert (pixels == (0xD5, 0x5E, 0)).all(2).any()  # the second curve has been drawn
