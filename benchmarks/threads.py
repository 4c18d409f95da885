"""How much faster large compute-bound workloads are on two threads than on one.

python benchmarks/threads.py
"""

import argparse

import race
from timing import measured_apart, print_summary

WORKLOADS = "bias_gelu,haversine,nbody,black_scholes,matmul,attention,product_chain"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=WORKLOADS, help="workloads of race.py, with commas")
    parser.add_argument("--seconds", type=float, default=1, help="for each timing (default: 1)")
    options = parser.parse_args()
    arguments = "--child", "numfuse", "--only", options.only, "--seconds", options.seconds
    one, two = (measured_apart(race.__file__, *arguments, NUMFUSE_NUM_THREADS=n) for n in "12")

    print(f"{'ms per call':24}{'one':>9}{'two':>9}  ratio")
    ratios = []
    for name in one:
        if error := one[name].get("error") or two[name].get("error"):
            raise SystemExit(f"{name}: {error}")
        slow, fast = one[name]["time"], two[name]["time"]
        ratios.append(slow / fast)
        print(f"{name:24}{slow * 1e3:9.3f}{fast * 1e3:9.3f}{ratios[-1]:7.2f}")
    print_summary("speed-up", ratios)


if __name__ == "__main__":
    main()
