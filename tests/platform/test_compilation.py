import jax

from jaxrl._platform import compilation
from jaxrl._platform.compilation import compiler_options

COMMANDS = "xla_gpu_enable_command_buffer"


def test_xla_takes_loops_and_branches_into_cuda_graphs(tmp_path):
    options = compiler_options("gpu") | {"xla_dump_to": str(tmp_path)}
    jax.jit(lambda x: x + 1).lower(0.0).compile(options)
    (dumped,) = tmp_path.glob("*.debug_options")
    is_new = jax.__version_info__ >= (0, 12)
    for command in ("FUSION", "CUBLAS", "WHILE", "CONDITIONAL", *["COLLECTIVES_KERNEL"] * is_new):
        assert f"{COMMANDS}: {command}\n" in dumped.read_text()


def test_the_users_own_flags_win(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--{COMMANDS}= --xla_backend_optimization_level=3")
    assert COMMANDS not in compiler_options("gpu")
    assert list(compiler_options("cpu")) == ["xla_cpu_prefer_vector_width"]


def test_a_command_that_xla_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setattr(compilation, "_IN_GRAPHS", ("FUSION", "NO_SUCH_COMMAND", "WHILE"))
    assert compiler_options("gpu")[COMMANDS] == "FUSION,WHILE"
