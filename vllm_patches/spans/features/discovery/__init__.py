"""Engine: finding spans in a prompt that marks none, as passages that its tenant has sent before.

`index` is the way in. It asks `prefixes` how much of a prompt continues an earlier one, `history` and
`taught` what the rest repeats, and `passages` where to cut that into documents, at the `boundaries` of the
text.
"""

from vllm_patches.core.settings import Setting, boolean
from vllm_patches.spans.feature import Feature

DISCOVER = Setting("VLLM_V1_SPANS_DISCOVER", boolean, False)

FEATURE = Feature(
    name="discovery", switch=DISCOVER, implies_patch=True, listener=f"{__name__}.listener:Discovery"
)
