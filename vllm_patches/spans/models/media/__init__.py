"""Images and videos outside a prompt's spans."""

from vllm_patches.spans.feature import Feature, Trait, on_objects

FEATURE = Feature(
    name="media",
    handles=Trait.MEDIA,
    listener=f"{__name__}.listener:MediaListener",
    worker=f"{__name__}.worker:EncoderInputs",
    targets=[
        on_objects(
            "vllm.v1.core.sched.scheduler:Scheduler",
            "_try_schedule_encoder_inputs",
            "request",
            "num_computed_tokens",
            "num_new_tokens",
        )
    ],
)
