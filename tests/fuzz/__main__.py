"""python -m tests.fuzz CORPUS [TARGET...] [LIBFUZZER FLAG...], such as `/tmp/corpus graphql mcp -max_total_time=600`.

With no target it runs all. An input's first byte picks one, so to repeat a finding, give its file and the same targets.
"""

import sys
from pathlib import Path

import atheris

corpus, flags = Path(sys.argv[1]), [word for word in sys.argv[2:] if word.startswith("-")]

with atheris.instrument_imports(include=["outgate", "outgate_sidecar", "outgate_operator"]):
    from tests.fuzz import (  # noqa: F401
        actions,
        approvals,
        credentials,
        model_usage,
        operations,
        policies,
        record_logs,
        relay,
        responses,
        sql,
        tasks,
    )
    from tests.fuzz.registry import TARGETS

    selected_targets = [TARGETS[word] for word in sys.argv[2:] if word not in flags] or list(TARGETS.values())
    seeds = [bytes([number]) + seed for number, (_, seeds) in enumerate(selected_targets) for seed in seeds]

    def run_target(data: bytes) -> None:
        if data:
            selected_targets[data[0] % len(selected_targets)][0](data[1:])

    # Some modules are imported on first use, and must be instrumented too.
    for seed in seeds:
        run_target(seed)

if not corpus.is_file():
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
limits = ["-timeout=20", "-rss_limit_mb=1024", "-max_len=8192", f"-artifact_prefix={corpus}-"]
atheris.Setup([sys.argv[0], *limits, *flags, str(corpus)], run_target)
atheris.Fuzz()
