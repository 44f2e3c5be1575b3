"""Decides whose code has to change, and words a finding's help for that party."""

from graphfence.checker.analysis.findings import Finding, Site
from graphfence.checker.analysis.phrases import installed_as, place

# Through these a program launches and waits for itself. Other parts of PyTorch do so unasked.
_PLAIN_CALLS = ("distributed_c10d.py", "_functional_collectives.py", "c10d_logger.py")
_ABOUT_A_WAIT = ("use-before-wait", "write-in-flight", "free-in-flight")
_ABOUT_ORDER = (*_ABOUT_A_WAIT, "never-waited", "stream-race", "crosses-capture")
_MEANWHILE = "Report it there with these frames; until it is mended, a --baseline can hold it"


def help_for(finding: Finding) -> str:
    if finding.rule not in _ABOUT_ORDER:
        # The others may come from what the program passes to a library, or from when it calls it.
        return finding.help
    if any(site.location.scratch for site in finding.sites):
        return finding.help
    owners = {site.role: _library(site) for site in finding.sites}
    names = " and ".join(dict.fromkeys(filter(None, owners.values())))
    if owners and all(owners.values()):
        return f"every line of this is inside {names}, where the code has to change. {_MEANWHILE}"
    if finding.rule in _ABOUT_A_WAIT and (library := owners.get("wait")):
        wait = next(site.location for site in finding.sites if site.role == "wait")
        role = next(role for role, owner in owners.items() if not owner)
        if role == "launch":
            return f"{library} does not know of this collective: finish it before {library} runs"
        return (
            f"{library} waits for this collective in the call at {place(wait)}: "
            f"move your {role} after that call"
        )
    return finding.help


def _library(site: Site) -> str:
    """Returns the package that makes this call by itself, or nothing if the user's line does."""
    origin = site.origin
    if origin.kind == "library":
        return (installed_as(origin.file) or "graphfence").split("/")[0].removesuffix(".py")
    for frame in site.location.stack:
        if frame.kind != "base":
            break
        inside = "/torch/distributed/" in frame.file or "/torch/nn/parallel/" in frame.file
        if inside and not frame.file.endswith(_PLAIN_CALLS):
            return "PyTorch"
    return ""
