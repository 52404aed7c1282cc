"""Which module measures an operator under which version of vLLM."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from thresher.errors import ThresherError


@dataclass(frozen=True)
class Route:
    """A module of `thresher.collect.operators`, for releases from `since` and before `before`."""

    module: str
    since: str
    before: str | None = None

    def matches(self, version: Version) -> bool:
        """A pre-release counts as its release."""
        release = Version(version.base_version)
        return Version(self.since) <= release and (
            self.before is None or release < Version(self.before)
        )

    def __str__(self) -> str:
        return f">={self.since}" + (f",<{self.before}" if self.before else "")


ROUTES = {  # newest first
    "gemm": (Route("gemm", "0.26"),),
    "moe": (Route("moe_v2", "0.27"), Route("moe_v1", "0.26", "0.27")),
    "attention": (Route("attention_v2", "0.35"), Route("attention_v1", "0.26", "0.29")),
    "mla": (Route("mla_v2", "0.35"), Route("mla_v1", "0.26", "0.29")),
    "dsa": (Route("dsa_v2", "0.35"), Route("dsa_v1", "0.26", "0.29")),
    "thresher_attention": (Route("thresher_attention", "0"),),
    "thresher_dsa": (Route("thresher_dsa", "0"),),
}


class Unsupported(ThresherError):
    """No route matches."""


def route(operator: str, version: str) -> Route:
    try:
        parsed = Version(version)
    except InvalidVersion:
        raise Unsupported(f"vLLM's version {version!r} is not a PEP 440 version") from None
    for candidate in ROUTES[operator]:
        if candidate.matches(parsed):
            return candidate
    ranges = " or ".join(map(str, reversed(ROUTES[operator])))
    raise Unsupported(f"{operator} needs vLLM {ranges}, and this is {version}")
