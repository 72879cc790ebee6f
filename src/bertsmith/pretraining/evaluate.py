from bertsmith.pretraining.objective import evaluate_text as evaluate_text
