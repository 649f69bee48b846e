"""For `--worker-extension-cls`: finds any change to a block while some request shares it, whoever made it."""

from collections import Counter

import torch


class SourceWatch:
    def watch_sources(self):
        execute, layers, read_by = self.execute_model, self.model_runner.span_worker.layers, {}
        self.source_counts = counts = Counter(checked=0, written=0)

        def contents(block_ids):
            return torch.cat([layer.cache.view(torch.uint8)[block_ids] for layer in layers])

        def watched(output):
            for name in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
                read_by.pop(name, None)
            for name, step in getattr(output, "span_steps", {}).items():
                block_ids = [step.block_ids[0][index] for one in step.shared for index in one.indices]
                read_by[name] = block_ids, contents(block_ids)
            result = execute(output)
            for block_ids, before in read_by.values():
                counts["checked"] += len(block_ids)
                counts["written"] += not contents(block_ids).equal(before)
            return result

        self.execute_model = watched

    def watched_sources(self):
        """How often a shared block was looked at after a step, and how often a request's had changed."""
        return dict(self.source_counts)
