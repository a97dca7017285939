"""BERT, the encoder that the others differ from."""

from onward_worker.models.encoder import Encoder


class Bert(Encoder):
    architectures = ("Bert", "BertForMaskedLM")
    prefix = "bert."
    classifier = ("bert.pooler.dense", "classifier")
