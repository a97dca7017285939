"""Llama, the decoder that the other families differ from."""

from onward_worker.models.decoder import Decoder


class Llama(Decoder):
    architectures = ("Llama",)
