import logging
from contextlib import closing

from bertsmith.notes import logger
from bertsmith.pretraining.objective import describe_pretraining
from bertsmith.training.budget import Progress
from bertsmith.training.display import Display
from support.commands import python
from support.outside import package

METRICS = {"mlm_loss": 5.25, "unigram_loss": 7.0, "mlm_accuracy": 0.2, "nsp_accuracy": 0.625}
STATUS = "25%, step 10, 1,500 tokens/s, 1m30s left"
FIGURES = "loss 5.250 (unigram 7.000), mask accuracy 20.0%, next-sentence 62.5%"


def show():
    with closing(Display()) as display:
        display.stepped(Progress(steps=9, tokens=40_000, seconds=27), 0.2)
        display.stepped(Progress(steps=10, tokens=45_000, seconds=30), 0.25)
        display.validated(describe_pretraining(METRICS))
        display.stepped(Progress(steps=11, tokens=50_000, seconds=33), 0.3)


def test_a_log_gets_a_line_for_each_validation(monkeypatch, caplog, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    show()
    assert caplog.messages == [f"{STATUS}: {FIGURES}"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(monkeypatch, caplog, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    show()
    out, err = capsys.readouterr()
    assert STATUS in err and FIGURES in err
    assert "━" in err or "---" in err  # the second in Windows' older console
    assert not out and not caplog.messages


def test_a_silenced_logger_silences_the_bar(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(logger, "level", logging.WARNING)
    show()
    assert "━" not in capsys.readouterr().err


IN_A_KERNEL = """
import json, sys
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel(extra_arguments=["--IPKernelApp.log_level=ERROR"])
messages = []
client.execute_interactive(sys.argv[1], output_hook=messages.append, timeout=120)
manager.shutdown_kernel(now=True)
print(json.dumps([[m["msg_type"], m["content"]["data"]["text/html"]] for m in messages if "data" in m["content"]]))
"""
CELL = """
from contextlib import closing
from bertsmith.training.budget import Progress
from bertsmith.training.display import Display
with closing(Display()) as display:
    display.stepped(Progress(steps=9, tokens=40_000, seconds=27), 0.2)
    display.stepped(Progress(steps=10, tokens=45_000, seconds=30), 0.25)
"""


def test_a_notebook_gets_one_bar_that_is_updated():
    package("ipykernel")
    (first, _), (second, html) = python(IN_A_KERNEL, CELL).json
    assert (first, second) == ("display_data", "update_display_data")
    assert '<progress value="0.2500">' in html and STATUS in html
