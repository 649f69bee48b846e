"""The base class of a feature's part in each worker."""

from collections.abc import Container, Iterable, Sequence
from typing import TYPE_CHECKING

from vllm_patches.core import objects
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.interfaces import InputBatch, ModelRunner, NewRequestData, Original, SchedulerOutput
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.worker.rows import BatchRow, RowTokens

if TYPE_CHECKING:
    from torch import Tensor, nn

    from vllm_patches.spans.hooks.worker.layers import LayerReader
    from vllm_patches.spans.kv.rope import Rope


class WorkerListener:
    """It hears of a step's events in this order. An error in `start` fails the self-check."""

    def __init__(self, name: str, runner: ModelRunner, block_sizes: BlockSizes) -> None:
        self.name, self.runner, self.block_sizes = name, runner, block_sizes

    def start(self) -> None: ...

    def wrap(self, holder: object, method: str, wrapper: Original) -> None:
        """Calls go to `wrapper(original, *args, **kwargs)`. The feature must have declared the method."""
        objects.wrap(PATCH_NAME, self.name, holder, method, wrapper)

    # For the self-check

    def other_models(self) -> Iterable["nn.Module"]:
        """Those beside the main one that keep KV in the pool."""
        return ()

    def steps_of_the_repeated_prompt(self, steps: Iterable[Step]) -> Iterable[Step]:
        """Each is run before the next is asked for."""
        return steps

    def unscored_layers(self) -> Container[str]:
        return ()

    def reader_for(self, attention: object) -> "LayerReader | None":
        """For a kind of attention layer that only this feature knows."""
        return None

    # A step

    def request_left(self, request_id: str) -> None: ...

    def request_came(self, request: NewRequestData) -> None:
        """One with a plan."""

    def rows_laid_out(
        self, output: SchedulerOutput, request: NewRequestData, step: Step, rows: Sequence[BatchRow]
    ) -> None:
        """`output` is the step that the model runner will get."""

    def row_made(self, request_id: str, row: BatchRow, tokens: RowTokens) -> None: ...

    def step_expanded(self, output: SchedulerOutput) -> None:
        """Each of our rows is now a new request in it."""

    def before_copies(self, output: SchedulerOutput) -> None: ...

    def adjust_copies(self, request_id: str, step: Step) -> Step:
        return step

    def batch_prepared(self, batch: InputBatch) -> None: ...

    def key_angles(self, step: Step, rope: "Rope", num_blocks: int) -> Sequence["Tensor"]:
        """For a probe: what each slot's key has yet to be rotated by, as from `Rope.angles`. Empty for
        none."""
        return ()
