"""vLLM's example connector, with noise in place of some of what it loads."""

from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector


class HoleyConnector(ExampleConnector):
    def get_computed_token_gaps(self, request):
        return self._kv_transfer_config.get_from_extra_config("holes", [])

    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)
        for request in self._get_connector_metadata().requests:
            for start, end in [] if request.is_store else self.get_computed_token_gaps(request):
                slots = request.slot_mapping[start:end]
                for layer in forward_context.no_compile_layers.values():
                    layer.kv_cache[slots // self._block_size, :, slots % self._block_size] = 9.0
