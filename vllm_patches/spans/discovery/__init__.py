"""Engine: finding spans in a prompt that marks none, as runs of tokens that its tenant has sent before.

`index` is the way in. It asks `prefixes` how much of a prompt continues an earlier one, `history` and
`taught` what the rest repeats, and `runs` where to cut that into documents, at the `boundaries` of the text.
"""
