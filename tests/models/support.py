"""What several tests of models share."""

AS_IN_VERL = "+model.override_config.rope_scaling={type:yarn,factor:4.0,original_max_position_embeddings:8}"
