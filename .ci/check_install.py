"""Installs bertsmith with no extras, in a fresh environment outside the checkout, and uses it there.

    python .ci/check_install.py         # a wheel, built from the working tree
    python .ci/check_install.py --git   # the last commit, by git+file://

The commands run with no terminal, in a locale of ASCII. Last comes an install that can get no compiler.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

CHECKOUT = Path(__file__).resolve().parents[1]
TORCH = f"torch=={os.environ.get('TORCH', '2.13.0')}"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONPATH": "", "BERTSMITH_CACHE": "cache"}
DISHES, VERDICTS = "饭面汤茶菜鱼肉粥", {"好评": "很好吃", "差评": "太难吃"}


def completed(*command: object, code: int = 0, **variables: str) -> subprocess.CompletedProcess[str]:
    print("$", ascii(" ".join(map(str, command))), flush=True)
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8"}
    done = subprocess.run(list(map(str, command)), env=os.environ | ASCII | variables, **options)
    if done.returncode != code or "Traceback" in done.stderr:
        sys.exit(f"Exit code {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def run(*command: object, code: int = 0) -> str:
    """Gives what it printed, or if it is meant to fail, its message."""
    done = completed(*command, code=code)
    return done.stderr if code else done.stdout


def install(scripts: Path, from_git: bool) -> None:
    pip = (scripts / "python", "-m", "pip")
    if not from_git:
        run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
    package = f"git+{CHECKOUT.as_uri()}" if from_git else next(Path("dist").glob("*.whl"))
    # As a user installs it, so that a new release which breaks us fails here. Only torch is held, for its size.
    run(*pip, "install", "--no-compile", TORCH, package)
    files = run(*pip, "show", "--files", "bertsmith")
    assert "py.typed" in files and "LICENSE" in files


def use(bertsmith: Path) -> None:
    rows = [
        (f"第{n}家的{dish}{words}。", label)
        for n in range(12)
        for dish in DISHES
        for label, words in VERDICTS.items()
    ]
    Path("corpus.txt").write_text("\n".join(text for text, _ in rows), encoding="utf-8")
    Path("reviews.csv").write_text("\n".join(map(",".join, [("text", "label"), *rows])), encoding="utf-8")
    assert "Here are its guesses" in run(bertsmith, "demo", "--time", "1s")
    run(bertsmith, "pretrain", "corpus.txt", "-o", "my-bert", "--steps", 20, "--batch-tokens", 256)
    run(bertsmith, "finetune", "reviews.csv", "-o", "my-classifier", "--model", "my-bert", "--epochs", 4)
    answers = run(bertsmith, "predict", "my-classifier", "第1家的汤很好吃。", "第1家的汤太难吃。", "--json")
    assert [json.loads(line)["label"] for line in answers.splitlines()] == list(VERDICTS)
    run(bertsmith, "explain", "my-classifier", "汤很好吃", "-o", "page.html")
    assert "<b>汤</b>" in Path("page.html").read_text(encoding="utf-8")
    Path("texts.parquet").write_bytes(b"PAR1")
    for extra, command in {
        "serve": ("serve", "my-classifier"),
        "onnx": ("export", "my-classifier", "-o", "exported"),
        "parquet": ("tokenize", "my-bert", "--input", "texts.parquet"),
    }.items():
        assert f'pip install "bertsmith[{extra}]"' in run(bertsmith, *command, code=2)


def check_kernels(scripts: Path) -> None:
    bertsmith = scripts / "bertsmith"
    assert json.loads(run(bertsmith, "info", "my-classifier", "--json"))["kernels"] != "torch"

    Path("no-zig.txt").write_text("ziglang==0", encoding="utf-8")
    neither = {"CC": "false", "PIP_CONSTRAINT": str(Path("no-zig.txt").absolute())}
    completed(scripts / "python", "-m", "pip", "install", "--force-reinstall", "--no-deps", CHECKOUT, **neither)
    done = completed(bertsmith, "predict", "my-classifier", "第1家的汤很好吃。", "--json")
    assert json.loads(done.stdout)["label"] == "好评"
    assert done.stderr.count("kernels are not built") == 1


def main() -> None:
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        venv.create("env", with_pip=True)
        scripts = Path(folder, "env", "Scripts" if os.name == "nt" else "bin")
        install(scripts, "--git" in sys.argv)
        use(scripts / "bertsmith")
        check_kernels(scripts)
        os.chdir(CHECKOUT)


if __name__ == "__main__":
    main()
