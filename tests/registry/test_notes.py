import pytest

import vllm_patches
from tests.registry.toys import arm, first, reason, toy, wrap


def noting(original, x):
    vllm_patches.note("toy", "latest", f"doubled {x}")
    return original(x)


def test_a_note_shows_in_the_status_until_its_topic_gets_another_or_an_empty_one(registry):
    arm(registry, toy(wrap(wrap=noting)))
    first().double(1)
    vllm_patches.note("toy", "other", "kept")
    first().double(2)
    assert vllm_patches.status() == [vllm_patches.Status("toy", "applied", "doubled 2; kept")]
    vllm_patches.note("toy", "latest", "")
    assert reason(registry) == "kept"


def test_a_note_goes_with_its_patch_and_one_for_a_disabled_patch_is_dropped(registry):
    arm(registry, toy(wrap(wrap=noting)))
    first().double(1)
    vllm_patches.revert_all()
    vllm_patches.note("toy", "other", "too late")
    assert vllm_patches.apply_all() == [vllm_patches.Status("toy", "applied", "")]


@pytest.mark.parametrize(
    ("arguments", "error", "said"),
    [
        (("tyo", "topic", "text"), ValueError, "no patch is registered as 'tyo'; there are toy"),
        ((toy(), "topic", "text"), TypeError, "a string as its name, not Patch"),
        (("toy", "topic", 3), TypeError, "a string as its text, not int"),
    ],
)
def test_a_bad_note_says_what_is_wrong(registry, arguments, error, said):
    arm(registry, toy())
    with pytest.raises(error, match=said):
        vllm_patches.note(*arguments)
