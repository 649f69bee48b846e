import pytest

from tests.registry.toys import arm, toy
from vllm_patches import Setting
from vllm_patches.patches import BUILT_IN
from vllm_patches.spans.settings import ALL


def test_a_slip_in_the_prefix_gets_a_did_you_mean_too(registry, monkeypatch, log):
    monkeypatch.setenv("VLLM_PATCH_STRICT", "1")
    arm(registry)
    assert any("did you mean VLLM_PATCHES_STRICT?" in line for line in log)


def test_a_misspelt_name_gets_one_did_you_mean(registry, monkeypatch, log):
    monkeypatch.setenv("VLLM_PATCHES_STRCIT", "1")
    arm(registry)
    registry.apply_all()
    assert log == [
        "WARNING VLLM_PATCHES_STRCIT is not a setting and has no effect; did you mean VLLM_PATCHES_STRICT?"
    ]


def test_another_unknown_name_is_left_until_vllm_starts_since_its_patch_may_yet_come(
    registry, monkeypatch, log
):
    monkeypatch.setenv("VLLM_PATCHES_TOY", "1")
    monkeypatch.setenv("VLLM_PATCHES_QUUX", "1")
    arm(registry)
    registry.register(toy())
    assert log == []
    registry.warn_of_unknown_variables()
    assert [line.split()[1] for line in log] == ["VLLM_PATCHES_QUUX"]


@pytest.fixture
def warnings_for(registry, monkeypatch, log):
    def start(variables, patches=BUILT_IN):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        arm(registry, *patches)
        registry.warn_of_unknown_variables()
        return [line for line in log if "is not a setting" in line]

    return start


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("VLLM_V1_SPAN_ENABLED", "VLLM_V1_SPANS_ENABLED"),
        ("VLLM_V1_SPANS_GAP_LENGHT", "VLLM_V1_SPANS_GAP_LENGTH"),
        ("VLLM_PATCHES_SPANS_DEBUG", "VLLM_V1_SPANS_DEBUG"),
        ("VLLM_AR_FLASHINFER_WORK_BUFFER_SIZE", "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
        ("VLLM_AR_FLASHINFER_WORKSPACE_SIZE", "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
    ],
)
def test_the_built_in_patches_own_prefixes_are_checked(warnings_for, name, meant):
    others = {"VLLM_V1_OUTPUT_PROC_CHUNK_SIZE": "1", "VLLM_AR_FLASHINFER_OTHER": "1"}
    [line] = warnings_for({name: "1", **others})
    assert line.endswith(f"{name} is not a setting and has no effect; did you mean {meant}?")


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((f"VLLM_PATCHES_SPAN_CACHE_{one.name.removeprefix('VLLM_V1_SPANS_')}", one.name) for one in ALL),
        ("VLLM_PATCHES_SPAN_CACHE_AUDTI", "VLLM_V1_SPANS_AUDIT"),
        ("VLLM_PATCHES_SPAN_CACHE_STRICT", "VLLM_PATCHES_STRICT"),
        ("VLLM_PATCHES_SPAN_CACHE_ENABLE", "VLLM_PATCHES_SPAN_CACHE"),
        ("VLLM_PATCHES_WORKSPACE_BUFFER_SIZE", "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"),
        ("VLLM_PATCHES_SPLITTING_OPS_EXTRA", "VLLM_PATCHES_EXTRA_SPLITTING_OPS"),
    ],
)
def test_a_setting_written_behind_its_patchs_toggle_is_given_its_real_name(warnings_for, name, meant):
    [line] = warnings_for({name: "1"})
    assert line.endswith(f"did you mean {meant}?")


def test_another_patch_gets_a_prefix_only_from_a_long_name_that_carries_its_own(warnings_for):
    declared = ["ACME_V2_WIDGETS_LIMIT", "VLLM_WIDGET_SIZE", "VLLM_LOGGING_EXTRA"]
    patch = toy(name="widget_cache", settings=[Setting(name, str, "") for name in declared])
    given = ["ACME_V2_WIDGET_LIMIT", "ACME_V2_OTHER", "VLLM_WIDGET_COUNT", "VLLM_LOGGING_LEVEL"]
    [line] = warnings_for(dict.fromkeys(given, "1"), [patch])
    assert line.endswith("did you mean ACME_V2_WIDGETS_LIMIT?")


def port(number, protocol):
    stem = f"PORT_{number}_{protocol.upper()}"
    address = f"{protocol}://127.0.0.1:{number}"
    return {
        "PORT": address,
        stem: address,
        f"{stem}_PROTO": protocol,
        f"{stem}_PORT": str(number),
        f"{stem}_ADDR": "127.0.0.1",
    }


KUBERNETES = {
    "SERVICE_HOST": "127.0.0.1",
    "SERVICE_PORT": "8000",
    "SERVICE_PORT_HTTP_METRICS": "9090",
    **port(8000, "tcp"),
    **port(53, "udp"),
    **port(9, "sctp"),
}
DOCKER_LINK = {
    "NAME": "/client/server",
    "ENV_HF_HOME": "/models",
    "ENV_MODEL_NAME": "tiny",
    "ENV_VLLM_PORT": "8000",
    **port(8000, "tcp"),
    "PORT_8000_TCP_START": "tcp://127.0.0.1:8000",
    "PORT_8000_TCP_END": "tcp://127.0.0.1:8003",
    "PORT_8000_TCP_PORT_START": "8000",
    "PORT_8000_TCP_PORT_END": "8003",
}


@pytest.mark.parametrize("variables", [KUBERNETES, DOCKER_LINK], ids=["Kubernetes", "Docker link"])
@pytest.mark.parametrize(
    "service", ["VLLM_PATCHES", "VLLM_PATCHED_LLAMA", "VLLM_PATCHES_SPAN_CACHE", "VLLM_V1_SPANS"]
)
def test_a_service_named_like_us_draws_no_warning_and_hides_no_slip(warnings_for, service, variables):
    given = {f"{service}_{suffix}": value for suffix, value in variables.items()}
    assert [line.split()[1] for line in warnings_for({**given, f"{service}_STRCIT": "1"})] == [
        f"{service}_STRCIT"
    ]


@pytest.mark.parametrize("name", ["VLLM_PATCHES_PORT", "VLLM_PATCHES_NAME", "VLLM_PATCHES_ENV_FILE"])
def test_such_a_name_that_a_person_set_still_draws_one(warnings_for, name):
    assert len(warnings_for({name: "8000"})) == 1
