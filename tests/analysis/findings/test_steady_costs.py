import pytest

from collector.analysis.findings.steady_costs import steady_costs
from collector.analysis.model.stacks import Line
from collector.vocabulary.activities import Activity
from tests.analysis.hand_built import MS, at, findings, model_of, with_devices


def test_a_finding_has_its_figures_as_fields():
    [finding] = findings(steady_costs, model_of({Activity.DATA: 10}))
    assert finding.text == "50% of each step is a wait for data: 10.0 ms of 20.0 ms."
    assert (finding.kind, finding.cost_ns, finding.share) == ("data", 39 * 10 * MS, 0.5)
    assert finding.figures == {"time_ns": 10 * MS, "step_ns": 20 * MS}


@pytest.mark.parametrize(("ms", "count"), [(14, 0), (16, 1)])
def test_a_cost_matters_from_its_threshold(ms, count):
    model = model_of({Activity.DATA: ms, Activity.OPERATORS: 100 - ms})
    assert len(findings(steady_costs, model)) == count


def test_a_large_share_of_almost_no_time_is_no_finding():
    assert findings(steady_costs, model_of({Activity.DATA: 2, Activity.OPERATORS: 1})) == []


def test_evaluation_now_and_then_is_told_with_its_steps_and_as_a_share_of_the_mean_step():
    model = model_of({Activity.EVALUATION: lambda step: 100 * (step % 10 == 0 < step)}, steps=41)
    [finding] = findings(steady_costs, model)
    assert finding.text.startswith(
        "50% of the time goes to evaluation: 10.0 ms of 20.0 ms in the mean step. "
        "It takes 100 ms, after every 10th step (steps 9, 19, 29, 39)."
    )


def test_the_lines_of_one_function_are_one_finding_at_the_hottest():
    lines = {at(Activity.PYTHON, 7): 4, at(Activity.PYTHON, 8): 6}
    [finding] = findings(steady_costs, model_of(lines))
    assert (finding.where, finding.share) == ("/job/train.py:8", 0.5)
    assert "lines 7, 8 together" in " ".join(finding.evidence)


def test_a_line_of_a_package_also_names_the_users_line():
    caller = Line("/job/train.py", 3, "<module>")
    spot = at(Activity.WAITING, 90, file="/site-packages/trainer.py", called_from=caller)
    [finding] = findings(steady_costs, model_of({spot: 30}))
    assert (finding.where, finding.user_where) == (
        "/site-packages/trainer.py:90",
        "/job/train.py:3",
    )


def test_many_functions_that_are_each_cheap_are_one_finding():
    lines = {at(Activity.PYTHON, n, f"part_{n}"): 10 for n in range(5)}
    [finding] = findings(steady_costs, model_of(lines | {Activity.OPERATORS: 50}))
    assert "spread over 5 places" in finding.text and finding.share == 0.5


def test_what_a_busy_device_hides_costs_nothing():
    model = with_devices(model_of({Activity.DATA: 10}), {Activity.COMPUTING: 20})
    assert findings(steady_costs, model) == []


def test_what_one_rank_evaluates_for_all_costs_the_job_all_of_that_time():
    def pause(step):
        return 110 * (step % 10 == 0 < step)

    meeting = {Activity.COMMUNICATION: 1}
    others = [meeting | {Activity.RANK_WAIT: pause}] * 7
    model = model_of(meeting | {Activity.EVALUATION: pause}, *others, steps=41)
    [finding] = findings(steady_costs, model)
    assert (finding.share, finding.cost_ns, finding.ranks) == (0.5, 440 * MS, (0,))
    assert "on rank 0, and the others wait for it" in finding.text


def test_the_step_before_an_evaluation_has_its_own_number():
    model = model_of({Activity.EVALUATION: lambda step: 100 * (step % 10 == 0 < step)})
    model.loops[0].steps.numbers[:] *= 10
    assert "(steps 90, 190, 290)" in findings(steady_costs, model)[0].text


def test_what_one_stage_of_a_pipeline_waits_is_not_shared_out_among_the_stages():
    stages = model_of({at(Activity.WAITING, 7): 30}, {Activity.COMMUNICATION: 30})
    stages.arrivals, stages.is_a_pipeline = None, True
    [finding] = findings(steady_costs, stages)
    assert (finding.share, finding.ranks) == (0.75, (0,))


def test_a_cost_saves_only_as_far_as_no_other_rank_is_as_late_without_it():
    line, meeting = at(Activity.WAITING, 7), {Activity.COMMUNICATION: 1}
    [everywhere] = findings(steady_costs, model_of(*[meeting | {line: 29}] * 2))
    assert everywhere.saving == (pytest.approx(0.7 * 29 / 40), 29 / 40)
    busier = meeting | {Activity.OPERATORS: 35, Activity.RANK_WAIT: 4}
    [on_one] = findings(steady_costs, model_of(meeting | {line: 29}, busier))
    assert on_one.saving[1] == pytest.approx(4 / 40)
