from bertsmith.cli.printing import print_prediction


def test_an_unlikely_space_is_shown_by_its_sign(capsys):
    guesses = [{"token": "high", "score": 0.4}]
    space = {"token": "␣", "text": "", "score": 0.01, "log_likelihood": -4.6, "suggestions": guesses}
    print_prediction({"text": "to  school"}, {"log_likelihood": -4.6, "suspects": [], "tokens": [space]})
    assert capsys.readouterr().out.splitlines()[-1] == "  unlikely: ␣ 1.0%, beside high 40.0%"
