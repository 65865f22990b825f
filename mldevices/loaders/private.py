"""Trainers' private names. Where one is missing, several ranks refuse a piped loader."""

# Lightning passes each loader through this, wherever it came from, to add its sampler.
LIGHTNING_ENTRIES = {
    f"{package}.trainer.connectors.data_connector": ["_DataConnector._prepare_dataloader"]
    for package in ("lightning.pytorch", "pytorch_lightning")
}
