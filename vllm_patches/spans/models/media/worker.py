"""Images and videos outside a prompt's spans, on the workers' side."""

from collections.abc import Sequence

from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import NewRequestData, SchedulerOutput
from vllm_patches.spans.messages import Step
from vllm_patches.spans.worker.rows import BatchRow


class EncoderInputs(WorkerListener):
    def rows_laid_out(
        self, output: SchedulerOutput, request: NewRequestData, step: Step, rows: Sequence[BatchRow]
    ) -> None:
        """The runner finds the images to encode through a row's id, and the request's own may be a
        source's."""
        if request.req_id in output.scheduled_encoder_inputs:
            with_images = next(row.request_id for row in rows if not row.is_source)
            inputs = output.scheduled_encoder_inputs = dict(output.scheduled_encoder_inputs)
            inputs[with_images] = inputs.pop(request.req_id)
        if rows[-1].tokens is not None:
            # A virtual request has no pixels to drop.
            compat.drop_encoder_input_updates(output, request.req_id)
