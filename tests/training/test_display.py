from bertsmith.tasks.protocol import Progress
from bertsmith.training.display import Display

METRICS = {"mlm_loss": 5.25, "unigram_loss": 7.0, "mlm_accuracy": 0.2, "nsp_accuracy": 0.625}
STATUS = "25%, step 10, 1,500 tokens/s, 1m30s left"
FIGURES = "loss 5.250 (unigram 7.000), mask accuracy 20.0%, next-sentence 62.5%"


def show():
    with Display() as display:
        display.stepped(Progress(steps=9, tokens=40_000, seconds=27), 0.2)
        display.stepped(Progress(steps=10, tokens=45_000, seconds=30), 0.25)
        display.validated(METRICS)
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
    assert STATUS in err and FIGURES in err and "━" in err
    assert not out and not caplog.messages
