"""`diff` says what changed before what got slower."""

import os

from tests.support import cli, cli_json, script

JOB = """
    import sys, time, torch
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rows, nap_s = int(sys.argv[1]), float(sys.argv[2])
    for batch in torch.utils.data.DataLoader(torch.ones(15 * rows, 8), rows):
        model(batch).sum().backward()
        time.sleep(nap_s)
        optimizer.step()
"""


def test_the_batch_a_setting_and_a_line_are_named_and_no_secret_is_kept():
    cli("run", "-o", "base", *script(JOB), 2, 0)
    variables = os.environ | {"CUDA_LAUNCH_BLOCKING": "1", "API_KEY": "hunter2"}
    cli("run", "-o", "new", *script("\n" + JOB), 8, 0.2, env=variables)
    view = cli_json("diff", "base", "new")
    assert [each["text"] for each in view["changed"]] == [
        "The batch went from 2 to 8: [2, 8] to [8, 8].",
        "CUDA_LAUNCH_BLOCKING went from none to 1.",
    ]
    assert view["lines"][0]["name"].endswith("time.sleep(nap_s)")
    text = cli("diff", "base", "new").stdout
    assert text.startswith("What changed:") and "machine" not in text
    assert cli_json("diff", "base", "base")["changed"] == []
    facts = cli("query", "SELECT value FROM facts", "new", "--format", "csv").stdout
    assert "CUDA_LAUNCH_BLOCKING" in facts and "hunter2" not in facts
