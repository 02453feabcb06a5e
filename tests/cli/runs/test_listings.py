import csv
import io
import os
import re

import pytest

from wholestep import track

HOSTILE = "=1+1 [bold]x[/] :smile: \x1b[31m\x07\x9b\u202e\nnext"


def line_with(text, word):
    (line,) = [line for line in text.splitlines() if line.split()[:1] == [word]]
    return line.split()


def test_an_empty_store_lists_nothing_in_every_format(cli, as_json):
    assert "No runs found" in cli("runs") and "No artifacts" in cli("artifacts")
    assert as_json("runs") == as_json("artifacts") == []
    assert cli("runs", "-f", "csv").startswith("id,name,")
    assert "nothing has been recorded" in cli("show", fails=True)


@pytest.mark.parametrize(
    "options, names",
    [
        ("", "broken slow good"),
        ("--experiment mnist", "slow good"),
        ("--tag a --tag b", "good"),
        ("--status failed --status killed", "broken"),
        ("--sort val/loss", "good slow broken"),
        ("--sort val/accuracy --limit 2", "broken good"),
    ],
)
def test_runs_are_filtered_and_sorted_alike_in_every_format(cli, as_json, ids, options, names):
    words, expected = ["runs", *options.split()], [ids[name] for name in names.split()]
    assert [run["id"] for run in as_json(*words)] == expected
    assert [row["id"] for row in csv.DictReader(io.StringIO(cli(*words, "--format", "csv")))] == expected
    assert [line.split()[0] for line in cli(*words).splitlines()[1:] if "more;" not in line] == expected


def test_the_table_of_runs_leads_with_held_out_results(cli, ids):
    table = cli("runs")
    assert line_with(table, "id")[5:7] == ["val/accuracy", "val/loss"]
    assert line_with(table, ids["good"])[5:8] == ["30", "0.1", "0.5"]


def test_a_run_is_an_id_a_prefix_a_name_or_latest(cli, as_json, ids):
    for ref in (ids["broken"], ids["broken"][:7], "broken", "latest"):
        assert as_json("show", ref)["id"] == ids["broken"]
    assert "No run has the id or name 'other'" in cli("show", "other", fails=True)


def test_show_gives_the_whole_run(cli, as_json, ids):
    text = cli("show", "broken")
    assert line_with(text, "status")[1] == "failed" and line_with(text, "optimizer.lr")[1] == "10.0"
    assert "it diverged" in text and "about broken" in text and "Provenance" in text
    assert line_with(cli("show", "good"), "val/loss")[1:5] == ["3", "0.5", "0.25", "20"]
    assert as_json("show", "good")["metrics"]["val/loss"]["best_step"] == 20
    assert ["params.optimizer.lr", "0.1"] in csv.reader(io.StringIO(cli("show", "good", "-f", "csv")))


def test_compare_shows_what_differs_and_marks_the_best(cli, as_json, ids):
    text = cli("compare", "slow", "good", "broken")
    assert line_with(text, "optimizer.lr")[1:] == ["0.01", "0.1", "10.0"] and "batch" not in text
    assert line_with(text, "val/loss")[1:] == ["1.5", "0.5", "*", "nan"]
    assert line_with(cli("compare", "slow", "good", "--all"), "batch")[1:] == ["32", "32"]
    best = {row["key"]: row["best"] for row in as_json("compare", "slow", "good", "broken")}
    assert best == {"optimizer.lr": [], "val/loss": [ids["good"]], "val/accuracy": [ids["broken"]]}


def test_metrics_gives_every_point_and_odd_values_stay_valid_json(cli, as_json, ids):
    points = as_json("metrics", "broken", "--key", "val/loss")
    assert [(point["step"], float(point["value"])) for point in points[:2]] == [(10, 2.0), (20, float("inf"))]
    assert points[2]["value"] == "NaN"
    assert line_with(cli("metrics", "good", "--key", "val/loss"), "20")[1] == "0.25"
    assert [metric["key"] for metric in as_json("metrics", "good")] == ["val/loss", "val/accuracy"]
    assert "'val/loss'" in cli("metrics", "good", "--key", "loss", fails=True)


def test_a_damaged_run_is_listed_as_that_and_can_be_deleted(cli, as_json, ids):
    os.truncate(track.get_run("slow").dir / "run.db", 1000)
    assert [run["status"] for run in as_json("runs")] == ["failed", "finished", "damaged"]
    assert line_with(cli("runs"), ids["slow"])[1] == "damaged"
    assert "is damaged" in cli("show", ids["slow"]) and "is damaged" in cli("metrics", ids["slow"], fails=True)
    cli("delete", ids["slow"], "--yes")
    assert len(track.runs()) == 2


@pytest.fixture
def hostile(tmp_path):
    (tmp_path / "file").write_text("x")
    for number in range(2):
        with track.start(HOSTILE, name=HOSTILE, tags=[HOSTILE], params={HOSTILE: f"@{number}"}, monitor=False) as run:
            run.log({HOSTILE: -1.5, "-loss": float("-inf")})
            run.note(HOSTILE)
            run.log_artifact(tmp_path / "file", name="+[red]", kind=HOSTILE, metadata={HOSTILE: HOSTILE})
            run.finish("failed", error=HOSTILE)
    return [["runs"], ["show"], ["metrics"], ["artifacts"], ["compare", *(run.id for run in track.runs())]]


def test_users_text_stays_text_on_a_terminal(cli, hostile, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "400")
    for words in hostile:
        text = re.sub(r"\x1b\[[012]m", "", cli(*words))  # our own bold and dim
        assert r"[bold]x[/] :smile: \x1b[31m" in text
        assert text.replace("\n", "").isprintable()


def test_users_text_is_no_formula_in_csv_and_comes_back_whole_from_json(cli, as_json, hostile):
    for words in hostile:
        cells = [cell for row in csv.reader(io.StringIO(cli(*words, "-f", "csv"))) for cell in row]
        assert any(cell.startswith("'=1+1") for cell in cells)
        assert all(cell.isprintable() for cell in cells)
        assert {cell for cell in cells if cell.lstrip()[:1] in set("=+-@")} <= {"-1.5", "-1e999"}
    assert as_json("runs")[0]["name"] == HOSTILE


def test_a_narrow_terminal_keeps_each_run_on_one_line(cli, ids, monkeypatch):
    track.start("mnist", name="long" * 30, monitor=False).finish()
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "80")
    lines = re.sub(r"\x1b\[[0-9;]*m", "", cli("runs")).splitlines()
    assert len(lines) == 5 and max(map(len, lines)) <= 80
    assert "longlong" in lines[1] and "finished" in lines[1]


def test_a_paths_control_characters_are_written_out_in_output_and_in_errors(cli, hostile, tmp_path, monkeypatch):
    name = "a\x1b]0;title\x07\x9b2J\r\u202eb"
    written = r"a\x1b]0;title\x07\x9b2J\r\u202eb"
    texts = [cli("artifacts", "+[red]", "-o", name)]
    monkeypatch.setenv("WHOLESTEP_HOME", str(tmp_path / name))  # a file, so nothing can be listed
    texts += [cli("runs", fails=True), cli("show", fails=True)]
    monkeypatch.setenv("WHOLESTEP_HOME", str(tmp_path / f"{name}.home"))
    texts.append(cli("show", fails=True))
    track.start("mnist", monitor=False).finish()
    texts.append(cli("show"))
    for text in texts:
        assert written in text and text.replace("\n", "").isprintable()
