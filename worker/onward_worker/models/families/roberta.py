"""RoBERTa and XLM-RoBERTa: BERT whose positions start after the padding token's id."""

from typing import Self

from pydantic import NonNegativeInt, model_validator

from onward_worker.models.encoder import Encoder, EncoderConfig


class RobertaConfig(EncoderConfig):
    pad_token_id: NonNegativeInt = 1

    @property
    def unused_positions(self) -> int:
        return self.pad_token_id + 1

    @model_validator(mode="after")
    def _count_usable_positions(self) -> Self:
        self.max_position_embeddings -= self.unused_positions
        return self


class Roberta(Encoder):
    architectures = ("Roberta", "RobertaForMaskedLM", "XLMRoberta", "XLMRobertaForMaskedLM")
    config_class = RobertaConfig
    prefix = "roberta."
    classifier = ("classifier.dense", "classifier.out_proj")
