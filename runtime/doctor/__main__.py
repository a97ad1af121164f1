"""The doctor's command line."""

import argparse
import sys
from collections.abc import Iterable

from runtime.doctor.machine import Finding, hardware, installation
from runtime.errors import Parse, run_command


def report(findings: Iterable[Finding]) -> bool:
    """Prints findings as they come, and returns whether all were well."""
    all_well = True
    for well, text in findings:
        print("ok     " if well else "PROBLEM", text, flush=True)
        all_well &= well
    return all_well


def main(parse: Parse = argparse.ArgumentParser.parse_args) -> None:
    try:
        from runtime.doctor.bundle import check_bundle
        from runtime.terminal.options import add_model_options, use_utf8
    except (ImportError, AttributeError) as error:
        fix = "Uninstall onnxruntime, onnxruntime-directml and onnxruntime-windowsml, and then install deltaport again"
        report([*installation(), (False, f"the runtime does not load ({error}). {fix}")])
        sys.exit(1)
    parser = argparse.ArgumentParser(prog="python -m runtime.doctor", description="Checks this machine and a bundle.")
    add_model_options(parser, optional=True)
    arguments = parse(parser)
    use_utf8()
    well = report([*installation(), *hardware()])
    if arguments.bundle:
        well &= report(check_bundle(arguments))
    sys.exit(0 if well else 1)


if __name__ == "__main__":
    run_command(main)
