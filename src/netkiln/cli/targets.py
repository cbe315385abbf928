"""`netkiln targets`."""

from netkiln.cli.options import Json


def targets(as_json: Json = False) -> None:
    """List the CPUs that --target takes.

    It also says whether this machine can run the code for each.

    Example: netkiln targets
    """
    from netkiln.compiler.families import FAMILIES
    from netkiln.compiler.targets import TARGETS, find_target
    from netkiln.engines.emulated import why_not_run
    from netkiln.report.terminal import print_json, print_table, say

    found, rows = [], []
    for target in (TARGETS | FAMILIES).values():
        reason, is_host = why_not_run(target), target is find_target("host")
        runs = "natively" if target.runs_here else "no" if reason else "under Node" if target.is_wasm else "emulated"
        found.append({"name": target.name, "devices": target.devices, "host": is_host, "runs": runs, "why_not": reason})
        members = [member.name for member, _ in FAMILIES[target.name].members] if target.name in FAMILIES else []
        found[-1]["members"] = members
        devices = target.devices + f", choosing at run time from {', '.join(members)}" * bool(members)
        rows.append((target.name + " (host)" * is_host, devices, f"no: {reason}" if reason else runs))
    if as_json:
        print_json({"targets": found})
        return
    print_table(["Target", "For", "Runs here"], rows)
    say("`host`, the default, is the fastest that runs natively.")
