import pytest

KINDS = {
    "everything": {"target_modules": r".*(_proj|embed_tokens|lm_head)", "r": 16},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 7, r"layers\.1\..*_proj": 1},
        "alpha_pattern": {"down_proj": 3, "^model.layers.0.self_attn.q_proj": 20},
    },
    "rslora": {"use_rslora": True, "r": 9, "lora_alpha": 4, "layers_to_transform": [1], "target_modules": ["up_proj"]},
}


@pytest.fixture(scope="session")
def adapters(tiny_llama, tmp_path_factory):
    """Three adapters of the tiny Llama."""
    from support.adapters import save_adapter

    folder = tmp_path_factory.mktemp("adapters")
    return [save_adapter(tiny_llama, folder / name, seed, **KINDS[name]) for seed, name in enumerate(KINDS)]
