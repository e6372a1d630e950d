"""A file that is loaded is known as the one that was saved."""

import json
import os

import torch

from collector.vocabulary.names import LOADED, SAVED


def test_a_load_is_matched_to_its_save_after_a_rename_and_no_path_is_stored(recorded, tmp_path):
    def job():
        torch.save(torch.ones(1), tmp_path / "last.pt")
        with open(tmp_path / "new.pt", "wb") as file:
            torch.save(torch.ones(500), file)
        os.replace(tmp_path / "new.pt", tmp_path / "last.pt")
        torch.save(torch.ones(1000), tmp_path / "best.pt")
        torch.load(tmp_path / "last.pt")

    facts = recorded(job)._dataset.stored("facts").to_pylist()
    saved, loaded = (
        [json.loads(each["value"])["file"] for each in facts if each["name"] == name]
        for name in (SAVED, LOADED)
    )
    assert len(set(saved)) == 3 and loaded == [saved[1]]
    assert ".pt" not in str(facts)
