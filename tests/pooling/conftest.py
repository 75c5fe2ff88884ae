import pytest


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A folder of sentence-transformers that takes the mean and normalises it, and transformers' model."""
    from support.pooling import add_modules, save

    folder = tmp_path_factory.mktemp("bert")
    model = save(folder, "BertModel")
    modules = ("Pooling", {"pooling_mode_mean_tokens": True}), ("Normalize", {})
    add_modules(folder, *modules, max_seq_length=160, prompts={"query": "query ", "document": ""})
    return folder, model


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    from support.pooling import save

    folder = tmp_path_factory.mktemp("cross-encoder")
    return folder, save(folder, "BertForSequenceClassification", num_labels=1)
