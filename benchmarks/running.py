"""The command line and subprocesses that the benchmarks share."""

import argparse
import shutil
import subprocess


def numbers_from(*command):
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return [tuple(map(float, line.split())) for line in output.stdout.splitlines()]


def has_r_package(name):
    probe = ["Rscript", "-e", f"library({name})"]
    if shutil.which("Rscript") and subprocess.run(probe, capture_output=True).returncode == 0:
        return True
    print(f"{name}: skipped, since Rscript or that package is missing. To install both:")
    print(f"  micromamba create -n {name} -c conda-forge r-{name} && micromamba activate {name}")
    return False


def run_parts(description, usual, on_request=(), **defaults):
    """Each part is a function of the options, which are `--seed` and one for each default."""
    parts = {part.__name__: part for part in (*usual, *on_request)}
    parser = argparse.ArgumentParser(
        description=description,
        epilog="\n".join(f"{name}: {part.__doc__}" for name, part in parts.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--parts", nargs="+", choices=parts, default=[p.__name__ for p in usual])
    for name, default in ({"seed": 0} | defaults).items():
        kind = {"action": "store_true"} if default is False else {"type": type(default)}
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, **kind)
    options = parser.parse_args()
    for name in options.parts:
        print(f"\n## {name}: {parts[name].__doc__}", flush=True)
        parts[name](options)
