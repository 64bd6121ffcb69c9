import measure
import pandas as pd


def test_measuring_one_repair_keeps_the_rows_of_the_others(tmp_path, monkeypatch):
    edited = tmp_path / "cause/runs/mend.measure-b/after.safetensors"
    edited.parent.mkdir(parents=True)
    edited.touch()
    file = tmp_path / "solo-repaired.csv"
    file.write_text("model,score\na,0.1\nb,0.2\nc,0.3\n")
    monkeypatch.setattr(measure, "RESULTS", tmp_path)
    monkeypatch.setattr(
        measure, "on_puzzles", lambda paths, _: pd.DataFrame({"model": list(paths), "score": 0.9})
    )
    measure.repaired(tmp_path / "puzzles.tsv")
    assert pd.read_csv(file).to_numpy().tolist() == [["a", 0.1], ["b", 0.9], ["c", 0.3]]
