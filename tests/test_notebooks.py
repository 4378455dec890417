import nbformat
import pytest

from notebooks.execute import ALL, execute, tagged

SMALL = {
    "1_first_run": {"STEPS": 8192},
    "2_your_own_loop": {"STEPS": 80},
    "3_seeds_and_sweeps": {"SEEDS": 2, "STEPS": 1100, "RATES": [1e-3, 1e-2]},
    "4_a_new_algorithm": {"STEPS": 2400, "ALPHAS": [0.0, 0.9], "SEEDS": 1},
    "5_goals_and_curiosity": {
        "SEEDS": 1, "REACH_STEPS": 1100, "MAZE_STEPS": 6400, "CAR_STEPS": 1600,
    },
    "6_several_agents": {"STEPS": 3840, "ROUNDS": 1100},
    "7_controllers": {"STEPS": 8192, "SAMPLES": 1000, "EPOCHS": 2},
    "8_your_own_robot": {"STEPS": 2048, "SEEDS": 1, "PAYLOADS": [1, 4]},
}  # fmt: skip
each_notebook = pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)


def assert_clean_with_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [x for x in outputs if x.output_type == "error" or x.get("name") == "stderr"]
    assert any("image/png" in str(output.get("data")) for output in outputs)


@each_notebook
def test_a_notebook_is_stored_as_it_ran_from_top_to_bottom(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert_clean_with_pictures(notebook)


def test_the_new_algorithm_takes_under_80_lines():
    notebooks = [nbformat.read(path, as_version=4) for path in ALL]
    (cell,) = (cell for notebook in notebooks for cell in tagged(notebook, "algorithm"))
    assert len(cell.source.splitlines()) < 80


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_at_a_small_size(path):
    notebook = execute(path, SMALL[path.stem])
    assert_clean_with_pictures(notebook)
    if path.stem == "1_first_run":
        _, training, *_ = (cell for cell in notebook.cells if cell.cell_type == "code")
        assert '<progress value="1.000">' in training.outputs[-1].data["text/html"]
        assert 'alt="learning curve"' in training.outputs[-1].data["text/html"]
        assert "<iframe" in tagged(notebook, "unstored")[0].outputs[0].data["text/html"]
