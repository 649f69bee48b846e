"""A kernel without a stand-in still works, but so slowly that it would distort every benchmark."""

from unittest import mock

from tests.spans.helpers import Case, doc, engine, text


def test_no_kernel_of_a_request_is_left_to_the_interpreter(tiny):
    from triton.runtime.interpreter import GridExecutor

    case = Case.of(text(0, 9), doc(1, 100), doc(2, 77), text(3, 9))
    with (
        engine(tiny("llama")) as llm,
        mock.patch.object(GridExecutor, "__call__", autospec=True, side_effect=GridExecutor.__call__) as run,
    ):
        for options in ({"marked": False}, {}, {"gap": 32}):
            case.run(llm, logprobs=None, **options)
    assert {call.args[0].fn.__name__ for call in run.call_args_list} == set()
