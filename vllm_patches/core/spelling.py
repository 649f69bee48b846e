"""Noticing environment variables that were meant as settings of ours, but are not."""

import os
import re
from collections.abc import Collection, Iterable, Iterator

from vllm_patches.core.patch import Patch

# Prefixes stop short of a word's end, so that a slip there (a missing plural, say) is noticed too.
_OWN_PREFIX = "VLLM_PATCH"
_LETTERS_OF_LAST_WORD = 4

# Kubernetes sets these for each service in the namespace, and Docker for each link, after its name.
_ADDRESS_VARIABLE = re.compile(
    r".+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_ADDR|_PORT)?(_START|_END)?)"
)


def unknown_names(known: Collection[str], patches: Iterable[Patch]) -> Iterator[tuple[str, str | None]]:
    """Each variable that looks like one of ours and is not, with the one that it resembles, if any."""
    for name in _names_like_ours(patches):
        if name not in known and not _is_set_for_a_service(name):
            from difflib import get_close_matches

            by_stem = {_stem(other): other for other in sorted(known)}
            close = get_close_matches(_stem(name), by_stem, n=1, cutoff=0.5)
            yield name, by_stem[close[0]] if close else None


def service_variables(patches: Iterable[Patch]) -> set[str]:
    """The variables that look like ours only because a service has a name such as `vllm-patches`."""
    return set(filter(_is_set_for_a_service, _names_like_ours(patches)))


def prefixes_of(patch: Patch) -> set[str]:
    """Where a variable carries its patch's name, the beginning up to there is taken to be that patch's.

    So ACME_V2_WIDGETS_LIMIT, of a patch `widget_cache`, gives ACME_V2_WIDG. Two words must come first,
    because a shorter beginning, such as VLLM_CUDA, is likely to be shared with other people's variables.
    """
    word = patch.name[:_LETTERS_OF_LAST_WORD].upper()
    variables = (*patch.aliases, *(setting.name for setting in patch.settings))
    return {found[0] for name in variables if (found := re.match(rf"([^_]+_){{2,}}?{word}", name))}


def _names_like_ours(patches: Iterable[Patch]) -> list[str]:
    prefixes = (_OWN_PREFIX, *(prefix for patch in patches for prefix in prefixes_of(patch)))
    return [name for name in os.environ if name.startswith(prefixes)]


def _is_set_for_a_service(name: str) -> bool:
    if _ADDRESS_VARIABLE.fullmatch(name):
        return True
    # A person might choose the remaining names too, so their values decide.
    if name.endswith("_PORT") and re.match(r"(tcp|udp|sctp)://", os.environ[name]):
        return True
    # A Docker link sets ALIAS_NAME=/container/alias, and ALIAS_ENV_X for each variable X of its target.
    link = re.fullmatch(r"(.+?)_(NAME|ENV_.+)", name)
    return bool(link and re.fullmatch(r"/[^/]+/[^/]+", os.environ.get(f"{link[1]}_NAME", "")))


def _stem(name: str) -> str:
    """Without the first two words, which would make every name resemble every other."""
    return re.sub(r"^VLLM_[A-Z0-9]+_", "", name).upper()
