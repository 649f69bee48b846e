import re

import pytest

from tests.install.environment import EXAMPLES, PRINT_SIZE, SIZE, WAYS_IN, Environment

GIB = str(2**30)


def printed(done):
    """vLLM logs to stdout too."""
    return done.stdout.splitlines()[-1]


def test_with_no_way_in_vllm_is_stock(installed):
    assert printed(installed.run("python", "-c", PRINT_SIZE, **{SIZE: "1GiB"})) == str(394 * 2**20)


@pytest.mark.parametrize("kind", ["wheel", "git", "editable"])
def test_each_way_in_works_outside_the_checkout_and_uninstalling_leaves_nothing(
    tmp_path, libraries, clone, wheel, kind
):
    environment = Environment(tmp_path, libraries)
    before = environment.files()
    source = {"wheel": [wheel], "git": [f"git+{clone.as_uri()}"], "editable": ["--editable", clone]}[kind]
    environment.pip("install", *source)
    environment.use("with_vllm")

    commands = {**WAYS_IN, "hook": [EXAMPLES / "ways_in/by_hook.sh"]}
    sizes = {way: printed(environment.run(*command, **{SIZE: "1GiB"})) for way, command in commands.items()}
    assert sizes == dict.fromkeys(WAYS_IN, GIB)

    environment.pip("uninstall", "vllm-patches")
    assert environment.files() == before
    assert "ModuleNotFoundError" in environment.run("python", "-c", "import vllm_patches", check=False).stderr


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_malformed_setting_stops_each_way_in_and_names_the_variable(installed, way):
    # Set as late as this, it gets past the launcher, and the hook itself has to refuse it.
    command = WAYS_IN[way] if way != "hook" else (*WAYS_IN[way][:3], "env", f"{SIZE}=big", *WAYS_IN[way][3:])
    done = installed.run(*command, check=False, **({} if way == "hook" else {SIZE: "big"}))
    assert done.returncode == 1
    assert f"{SIZE}='big': expected a number of bytes" in done.stderr.splitlines()[-1]


def test_strict_mode_stops_the_plugin_when_a_patch_is_unsupported(installed):
    code = "import sys; sys.modules['flashinfer'] = None; import vllm.plugins as p; p.load_general_plugins()"
    done = installed.run("python", "-c", code, check=False, VLLM_PATCHES_STRICT="1", **{SIZE: "1GiB"})
    assert "VLLM_PATCHES_STRICT is on, and workspace_buffer is unsupported" in done.stderr.splitlines()[-1]


def test_the_import_loads_neither_vllm_nor_torch_and_prints_nothing(installed):
    code = "import sys, vllm_patches; print(*{'vllm', 'torch', 'flashinfer'} & set(sys.modules), end='')"
    done = installed.run("python", "-c", code, VLLM_PATCHES_SPAN_CACHE="1", **{SIZE: "1GiB"})
    assert done.stdout == ""


def test_a_spawned_engine_and_its_worker_are_patched_too_with_other_peoples_patches(
    tmp_path, libraries, clone, wheel
):
    from tests import tiny_models

    environment = Environment(tmp_path, libraries)
    environment.pip("install", wheel, clone / "examples/third_party_patch")
    environment.use("with_vllm")
    example = (EXAMPLES / "ways_in/by_import.py").read_text()
    with_a_worker_process = example.replace("LLM(model,", "LLM(model, distributed_executor_backend='mp',")
    (tmp_path / "example.py").write_text(with_a_worker_process)
    done = environment.run(
        "python",
        "example.py",
        tiny_models.build("qwen3", tmp_path / "model", chat=True),
        VLLM_PATCHES_CPU_PLATFORM="1",
        VLLM_PATCHES_STRICT="1",
        VLLM_PATCHES_LONG_PROMPTS_LIMIT="2",
        VLLM_WORKER_MULTIPROC_METHOD="spawn",
    )
    log = done.stdout + done.stderr
    assert "Answer:" in done.stdout
    assert "Unknown vLLM environment variable" not in log
    assert "a prompt of 5 tokens has arrived" in log
    processes = set(re.findall(r"\((?:EngineCore|Worker)\w* pid=(\d+)\)", log))
    assert len(processes) == 2
    assert processes <= set(re.findall(r"pid=(\d+)\] splitting_ops: applied", log))
