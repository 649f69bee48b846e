"""Noticing environment variables that were meant as settings of ours, but are not."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from vllm_patches.core.patch import Patch
from vllm_patches.core.settings import GLOBAL

# Prefixes stop short of a word's end, so that a slip there (a missing plural, say) is noticed too.
_OWN_PREFIX = "VLLM_PATCH"
_LETTERS_OF_LAST_WORD = 4

# Kubernetes sets these for each service in the namespace, and Docker for each link, after its name.
_ADDRESS_VARIABLE = re.compile(
    r".+_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_ADDR|_PORT)?(_START|_END)?)"
)


def unknown_names(known: Collection[str], patches: Collection[Patch]) -> Iterator[tuple[str, str | None]]:
    """Each variable that looks like one of ours and is not, with the one that it resembles, if any."""
    for name in _names_like_ours(patches):
        if name not in known and not _is_set_for_a_service(name):
            by_stem = {_stem(other): other for other in sorted(known)}
            yield name, _setting_behind_a_toggle(name, patches) or _closest(_stem(name), by_stem, cutoff=0.5)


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


def _setting_behind_a_toggle(name: str, patches: Iterable[Patch]) -> str | None:
    """Most of such a name is the toggle, which it would resemble. Only the rest says what was meant."""
    for patch in patches:
        if name.startswith(f"{patch.toggle}_"):
            rest = name.removeprefix(f"{patch.toggle}_")
            length = len(rest.split("_"))
            by_words: dict[str, str] = {}
            # Where two settings share words, the patch's own wins, and then the shorter.
            for setting in (*GLOBAL, *sorted(patch.settings, key=lambda one: -len(one.name))):
                words = setting.name.split("_")
                by_words |= {"_".join(words[i : i + length]): setting.name for i in range(len(words))}
            by_words |= dict.fromkeys(("ENABLE", "ENABLED"), patch.toggle)
            if meant := _closest(rest, by_words, cutoff=0.75):
                return meant
    return None


def _closest(text: str, names: Mapping[str, str], cutoff: float) -> str | None:
    from difflib import get_close_matches

    close = get_close_matches(text, names, n=1, cutoff=cutoff)
    return names[close[0]] if close else None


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
