"""`netkiln targets`."""

from netkiln.cli.options import Json


def targets(as_json: Json = False) -> None:
    """List the CPUs that --target takes, and how this machine can run their code.

    Example: netkiln targets
    """
    from netkiln.building.targets import targets as list_targets
    from netkiln.report.terminal import print_json, print_table, say

    found = list_targets()
    if as_json:
        print_json({"targets": found})
        return
    rows = [
        (f"{t.name} (host)" if t.host else t.name, t.devices, f"no: {t.why_not}" if t.why_not else t.runs)
        for t in found
    ]
    print_table(["Target", "For", "Runs here"], rows)
    say("`host`, the default, is the fastest that runs natively.")
