"""The catalogue's file."""

from vllm_patches.spans.features.library.register import FILE_NAME, Addition, Label, Register, Use

TOKENS = list(range(70000, 70040))


def add(register, span_id, time=1.0, pin=False, teach=False):
    register.added([Addition(Use(span_id, "the salt", 40, time, b"m", [b"k"]), TOKENS, Label())], pin, teach)


def listed(register):
    return [row.id for row in register.page("the salt", "", "", 100, b"m")]


def test_tokens_and_salt_are_kept_only_while_they_are_needed(tmp_path):
    def is_in_the_file():
        content = (tmp_path / FILE_NAME).read_bytes()
        return b"the salt" in content, TOKENS[5].to_bytes(4, "little") in content

    add(register := Register(tmp_path), "a")
    assert is_in_the_file() == (False, False)
    add(register, "a", pin=True)
    assert is_in_the_file() == (True, True)
    register.unpinned("a")
    assert is_in_the_file() == (False, False)
    add(register, "a", teach=True)
    register.unpinned("a")
    assert [list(state.tokens) for state in register.at_start(100)[1]] == [TOKENS]
    register.removed("a", 2.0, False)
    assert is_in_the_file() == (False, False)


def test_only_a_use_after_a_removal_undoes_it(tmp_path):
    add(register := Register(tmp_path), "a")
    register.removed("a", 5.0, False)
    for time, expected in ((4.0, []), (6.0, ["a"])):
        register.used([Use("a", "the salt", 40, time)])
        assert listed(register) == expected


def test_a_sweep_forgets_only_what_is_old_unpinned_and_stored_nowhere(tmp_path):
    register = Register(tmp_path)
    for span_id in ("gone", "pinned", "recent", "stored"):
        add(register, span_id, 9.0 if span_id == "recent" else 1.0, pin=span_id == "pinned")
    assert register.sweep("", 100, 5.0, lambda span_id, copies: span_id == "stored") == ""
    assert (listed(register), register.copies_of("gone")) == (["pinned", "recent", "stored"], [])


def test_a_reader_hears_of_changes_in_a_file_that_was_made_anew(tmp_path):
    for span_id in "abc":
        add(register := Register(tmp_path), span_id)
    revision, _ = register.at_start(0)
    (tmp_path / FILE_NAME).write_bytes(b"x" * 9000)
    add(register, "d")
    assert [state.id for state in register.changes(revision, 10)] == ["d"]
