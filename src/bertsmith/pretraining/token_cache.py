from bertsmith.pretraining.corpus import prepare as prepare
