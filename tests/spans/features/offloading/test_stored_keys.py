"""The keys of offloaded spans are a stored format. If a value here has to change, so does its version."""

import hashlib
from types import SimpleNamespace

import pytest
import torch

from vllm_patches.spans.engine.tenants import AdapterFiles, LoadedAdapters
from vllm_patches.spans.features.offloading.fingerprint import settings_of
from vllm_patches.spans.features.offloading.stored_keys import Origin, model_fingerprint, stored_keys
from vllm_patches.spans.features.offloading.weights import weights_digest

ORIGIN = Origin(bytes(range(32)), "sälz", "adapter", b"\xff" * 32, 4, 1)
TOKENS = [1, 2, 3, 4, 5, 6, 70000, 8, 9, 10]


def test_the_keys_of_version_1():
    assert [key.hex() for key in stored_keys(ORIGIN, TOKENS, 1)] == [
        "a7e62526ed0a375450959cde90088e6a97eeacc8af209bcf7370616e626c636b",
        "f14bac53bcacd9ad7757280c87c8bedc1423f33454396e5e7370616e626c636b",
    ]


def test_the_docs_formula_gives_the_keys():
    def numbers(values):
        return b"".join(value.to_bytes(4, "little") for value in values)

    fields = [b"vllm-patches span 1", bytes(range(32)), b"s\xc3\xa4lz", b"adapter", b"\xff" * 32]
    fields += [numbers([4, 1]), numbers(TOKENS[:4])]
    root = hashlib.sha256(b"".join(len(field).to_bytes(8, "little") + field for field in fields)).digest()
    first = hashlib.sha256(root + numbers(TOKENS[4:9])).digest()[:24] + b"spanblck"
    second = hashlib.sha256(first + numbers(TOKENS[8:])).digest()[:24] + b"spanblck"
    assert stored_keys(ORIGIN, TOKENS, 1) == [first, second]


def model_config(**entries):
    config = {"rope_parameters": {"rope_theta": 1e4}, "sliding_window": None, "_name_or_path": "/models/a"}
    hf_config = SimpleNamespace(to_dict=lambda: config | {"transformers_version": "5.0.0"} | entries)
    return SimpleNamespace(hf_config=hf_config, revision="abc", quantization="fp8", dtype=torch.bfloat16)


def fingerprint(model=None, draft=None, cache_dtype="auto"):
    config = SimpleNamespace(
        model_config=model or model_config(),
        speculative_config=draft and SimpleNamespace(draft_model_config=draft, method="eagle"),
        cache_config=SimpleNamespace(cache_dtype=cache_dtype, kv_cache_layout="LBHNC"),
    )
    return model_fingerprint(settings_of(config), [b"one worker", b"another"])


def test_the_fingerprint_of_version_1():
    assert (
        fingerprint(draft=model_config(num_hidden_layers=1)).hex()
        == "b50f0812e74d0a3645bde19656e92c92f60ac7a68a74eecf45c425ee3622b238"
    )


def test_the_fingerprint_follows_what_the_kv_depends_on_and_nothing_else():
    changed = [
        SimpleNamespace(**vars(model_config()) | change)
        for change in ({"revision": "def"}, {"quantization": None}, {"dtype": torch.float16})
    ]
    changed.append(model_config(rope_parameters={"rope_theta": 1e6}))
    others = [fingerprint(), fingerprint(cache_dtype="fp8"), fingerprint(draft=model_config())]
    assert len({*others, *map(fingerprint, changed)}) == 7
    moved = model_config(_name_or_path="/models/b", transformers_version="6.0.0", new_option=None)
    assert fingerprint(moved) == fingerprint()


def weights():
    table = (torch.arange(300 * 200) % 251).float().view(300, 200)
    return {"table": table, "scale": torch.tensor(0.5), "odd": torch.arange(7, dtype=torch.int8)[1:]}


def test_the_digest_of_weights_of_version_1():
    assert (
        weights_digest(weights().items()).hex()
        == "a0c150a29b44b65433ca861adb062e13aa095e26a8e7c5f73aae34734f28d8a1"
    )


def test_any_changed_or_moved_weight_changes_the_digest():
    digests = [weights_digest(weights().items())]
    for place in (0, 30001, 300 * 200 - 1):
        changed = weights()
        changed["table"].view(-1)[place] += 2**-15
        digests.append(weights_digest(changed.items()))
    # Within a row of the sums, and within a column.
    for other in (102, 100 + 2 * 8192):
        moved = weights()
        flat = moved["table"].view(-1)
        flat[[100, other]] = flat[[other, 100]]
        digests.append(weights_digest(moved.items()))
    assert len(set(digests)) == 6


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_bytes(b"{}")
    (tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    (tmp_path / "README.md").write_bytes(b"not read")
    return tmp_path


def test_the_digest_of_an_adapter_of_version_1(adapter):
    assert (
        AdapterFiles(str(adapter)).digest().hex()
        == "5ce38b1b06286fbc3c05a1974c3d12f337ad36d18733d2dc725626bf0b89cb22"
    )


def test_an_adapter_whose_files_do_not_tell_what_was_loaded_shares_with_nobody(adapter):
    adapters, folder = LoadedAdapters(), str(adapter)
    old = adapters.seen(1, folder).digest()
    (adapter / "adapter_model.safetensors").write_bytes(b"new weights")
    new = AdapterFiles(folder).digest()
    assert adapters.seen(1, folder).digest() not in (old, new)
    assert adapters.seen(1, folder, is_read_again=True).digest() == new != old
    assert AdapterFiles("on/a-hub").digest() != AdapterFiles("on/a-hub").digest()
