"""benchmarks/gpu_check.py, which must work on the first GPU that it meets."""

import sys
from argparse import Namespace

import gpu_check
import pytest

from bertsmith.runtime.hardware import CPU
from support.commands import spawn


def test_the_table_has_our_ratio_and_names_what_did_not_finish():
    results = {stage: {"tokens": [900, 1000, 1200], "memory": 2.5e9} for _, _, stage in gpu_check.RACES}
    results["pretrain_peer"] = {"tokens": [400, 400, 500], "memory": 7e9}
    results["pretrain_compiled_peer"] = None
    assert gpu_check.speed_table(results, {"pretrain_compiled_peer": "out of time"})[2:5] == [
        "| Pre-training | bertsmith | 1,000 (900 to 1,200) |  | 2.5 |",
        "| Pre-training | transformers | 400 (400 to 500) | 2.50 | 7.0 |",
        "| Pre-training | transformers, compiled | out of time | | |",
    ]
    machine = {"name": "NVIDIA H100 80GB HBM3", "matmul_speed": 700e12}
    line = gpu_check.share_of_peak(machine, {"operations": [445e12]})
    assert "445 TFLOP/s, 64% of a large" in line and "45% of the rated 989" in line


def test_a_stage_that_fails_or_outlasts_the_deadline_is_remembered(tmp_path):
    stages = gpu_check.Stages(Namespace(minutes=10), tmp_path)
    assert stages.passes("good", "-c", "pass") and not stages.passes("bad", "-c", "raise SystemExit(3)")
    assert stages.failures == {"bad": "failed"}
    late = gpu_check.Stages(Namespace(minutes=0), tmp_path)
    assert not late.passes("slow", "-c", "import time; time.sleep(60)")
    assert late.failures == {"slow": "out of time"}


@pytest.mark.skipif(sys.platform == "win32", reason="the benchmarks need the resource module")
def test_the_races_run(tmp_path):
    import gpu_stages

    bench = gpu_stages.Bench(tmp_path, CPU, gpu_stages.Size(1, 64, 128, 32, 0))
    gpu_stages.prepare(bench)
    (tmp_path / "corpus.txt").write_text("\n\n".join(f"{text}.\nw1 w2." for text in bench.texts()))
    for _, _, stage in gpu_check.RACES:
        if "compiled" not in stage:
            assert min(getattr(gpu_stages, stage)(bench)["tokens"]) > 0


@pytest.mark.slow
def test_the_whole_check_passes_on_a_cpu():
    done = spawn(gpu_check.__file__, "--device", "cpu", "--tiny", program=[sys.executable])
    assert done.code == 0, done.err
