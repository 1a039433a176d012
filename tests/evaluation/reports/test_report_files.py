import csv
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from matplotlib.image import imread

from thinktwice.evaluation import Run

FORMAT_1 = Path(__file__).parents[1] / "format_1"

# The report allows no script of its own, so an outer page clicks the filters and inspects it.
INSPECTOR = """<iframe width="390" src="report.html"></iframe><pre></pre><script>
onload = () => {
  const all = selector => [...frames[0].document.querySelectorAll(selector)];
  const dom = {};
  for (const label of all("[name=filter] + label")) {
    label.click();
    dom[label.textContent] = all("article").flatMap((node, n) => node.offsetHeight ? [n + 1] : []);
  }
  all("[for=has-wrong]")[0].click();
  dom.wrongRows = all("article > details").filter(node => node.offsetHeight).length;
  all("[for=method-2]")[0].click();
  dom.count = frames[0].getComputedStyle(all("[for=has-wrong]")[0], "::after").content;
  dom.none = all(".no-matches")[0].offsetHeight > 0;
  all("[for=methods-disagree], [for=method-0]").forEach(label => label.click());
  dom.disagreeing = all("article > details bdi").filter(n => n.offsetHeight).map(n => n.innerText);
  all("[for=all], [for=any-method]").forEach(label => label.click());
  all("details").forEach(node => node.open = true);
  dom.overflows = all("html")[0].scrollWidth > 390;
  dom.golds = all(".votes .correct").length > 0;
  dom.injected = all("script, article img").length;
  dom.plots = all(".plot").filter(image => image.naturalWidth).length;
  dom.shaded = all("mark").slice(0, 2).map(mark => mark.textContent);
  dom.margins = all(".margins").slice(0, 2).map(line => line.textContent);
  dom.shades = new Set(all("mark").slice(0, 2).map(m => getComputedStyle(m).backgroundColor)).size;
  dom.checks = all(".checks .outcome").map(cell => cell.textContent);
  dom.leaves = all(".tree ul ul .text").map(leaf => leaf.textContent.slice(0, 10));
  document.querySelector("pre").textContent = JSON.stringify(dom);
};
</script>"""


def test_save_csv_escapes_formulas(tmp_path):
    Run(FORMAT_1).save_csv(tmp_path / "answers.csv")
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(row for row in csv.DictReader(file) if row["id"] == "3")
    assert (row["question"], row["answer"], row["reasoning"]) == ("'=1+1", "2", "'@SUM(A1) is 2")


def test_save_plot_writes_png(tmp_path):
    Run(FORMAT_1).save_plot(tmp_path / "plot.png", against="completion_tokens")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def make_labelled_run(directory, labels):
    """Return a copy of the stored run, with these labels for its three methods."""
    shutil.copytree(FORMAT_1, directory)
    for path in directory.iterdir():
        text = path.read_text()
        for method, label in zip(("cot-decoding", "mathprompter", "rstar"), labels, strict=True):
            text = text.replace(f'"method": "{method}"', f'"method": {json.dumps(label)}')
        path.write_text(text)
    return Run(directory)


def test_page_legend_has_every_label_as_text(tmp_path):
    labels = ["_private <b>$x$", "日本語の方法", "long," * 26]
    make_labelled_run(tmp_path / "run", labels).save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    legend = re.search('<ul class="series">(.*?)</ul>', page, re.DOTALL)[1]
    assert re.findall("<bdi>(.*?)</bdi>", legend) == [html.escape(label) for label in labels]


@pytest.mark.filterwarnings("error:Glyph")
def test_saved_plot_wraps_labels_and_draws_no_missing_glyph(tmp_path):
    unassigned = "\u0378"  # No font has it, whichever are installed.
    labels = ["_private $x$", f"日本語の方法{unassigned}", "long," * 26]
    run = make_labelled_run(tmp_path / "run", labels)
    run.save_plot(tmp_path / "plot.svg")
    texts = re.findall("<text[^>]*>(.*?)</text>", (tmp_path / "plot.svg").read_text("utf-8"))
    assert {*labels[:2]} <= {*texts}
    assert "long," * 26 in "".join(texts) and max(map(len, texts)) < 60

    run.save_plot(tmp_path / "labelled.png")
    Run(FORMAT_1).save_plot(tmp_path / "plain.png")
    labelled_width, plain_width = (
        imread(tmp_path / name).shape[1] for name in ("labelled.png", "plain.png")
    )
    assert labelled_width < 1.3 * plain_width


def test_page_of_large_run_lists_1000_questions_and_compares_costs(tmp_path):
    settings = json.loads((FORMAT_1 / "run.json").read_text())
    entry, failed = settings["methods"][0], next(Run(FORMAT_1).rows("rstar"))
    settings["data"]["questions"] = 1001
    settings["methods"] = [{**entry, "model": model, "asked": 1001} for model in ("small", "large")]
    (tmp_path / "run.json").write_text(json.dumps(settings))
    rows = [
        {**failed, "id": n, "method": entry["method"], "model": model, "evidence": {}}
        | {"outcome": outcome, "spent": {**failed["spent"], "cost": cost}}
        for n in range(1, 1002)
        for model, outcome, cost in [
            ("small", "wrong", 0.01),
            ("large", "correct" if n > 1 else "failed", 0.04),
        ]
    ]
    (tmp_path / "results.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Run(tmp_path).save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<article") == 1000 and "Only the first 1000" in page
    assert "Use cot-decoding on large. It is more accurate" in page
    assert (
        "4.0 times the cost" in page and "$0.04000" in page and "counted as not correct: 1" in page
    )


def test_page_states_its_question_limit(tmp_path):
    Run(FORMAT_1).save_html(tmp_path / "report.html", limit=2)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<article") == 2
    assert "Only the first 2 are listed" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_page_filters_and_layout_work_in_a_browser(tmp_path):
    Run(FORMAT_1).save_html(tmp_path / "report.html")
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = "--headless --disable-gpu --disable-background-networking --no-first-run --dump-dom"
    command = ["chromium", *flags.split(), "--allow-file-access-from-files"]
    command += ["--no-sandbox"] if os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "inspector.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout

    assert json.loads(html.unescape(re.search("<pre>(.*?)</pre>", page)[1])) == {
        "All": [1, 2, 3],
        "Wrong or no answer": [2],
        "Methods disagree": [2],
        "Chains disagree": [2],
        "Failed": [3],
        "wrongRows": 2,
        "count": '" (0)"',
        "none": True,
        "disagreeing": ["cot-decoding", "mathprompter"],
        "overflows": False,
        "golds": True,
        "injected": 0,
        "plots": 3,
        "shaded": ["7", "7"],
        "margins": ["Δ by token: 7 0.95", "Δ by token: 7 0.40"],
        "shades": 2,
        "checks": ["agrees", "differs"],
        "leaves": ["<img src=x"],
    }
