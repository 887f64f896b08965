"""Parameter groups, freezing and their updates, against `torch.optim` and timm."""

import pytest
import timm
from timm.optim import param_groups_layer_decay

from harness.programs import write_config
from parity import check_parity, format_summary
from reference.config import Config
from reference.fine_tuning import list_parameter_groups
from reference.network import Network

VIT = {
    "MODEL.BACKBONE.TYPE": "vit",
    "MODEL.BACKBONE.FORM": "timm",
    "MODEL.BACKBONE.DEPTH": 3,
    "MODEL.BACKBONE.EMBED_DIM": 48,
    "MODEL.BACKBONE.NUM_HEADS": 3,
}
RESNET = {"MODEL.BACKBONE.NUM_LAYERS": 18}
TIMM_EXCLUSIONS = ["biases", "norms", "embeddings"]
# The weight decay is large enough to be a measurable part of each update.
GROUPS = {
    "TRAIN.BACKBONE_LR_MULTIPLIER": 0.7,
    "TRAIN.LAYER_DECAY": 0.8,
    "TRAIN.WEIGHT_DECAY": 2.0,
    "TRAIN.CLIP_GRAD": True,
    "TRAIN.SCHEDULE": "cosine",
}
ADAMW = {
    "GENERAL.TOTAL_STEPS": 5,
    "TRAIN.LR": 1e-3,
    "TRAIN.MIN_LR": 4e-4,
    "TRAIN.ADAM_BETAS": [0.7, 0.9],
    "TRAIN.ADAM_EPSILON": 1e-3,
    "TRAIN.EMA": 0.5,
    "TRAIN.NO_WEIGHT_DECAY": [*TIMM_EXCLUSIONS, "*.blocks.2.mlp.*"],
    "MODEL.BACKBONE.FREEZE_STEPS": 2,
}
SGD = {
    "GENERAL.TOTAL_STEPS": 2,
    "TRAIN.OPTIMIZER": "sgd",
    "TRAIN.LR": 0.05,
    "TRAIN.NO_WEIGHT_DECAY": ["norms"],
    "MODEL.BACKBONE.FREEZE_STEPS": 1,
}
CASES = {
    "vit": VIT | GROUPS | ADAMW,
    "vit-frozen-block": VIT | GROUPS | SGD | {"MODEL.BACKBONE.FREEZE_BLOCKS": 1},
    "resnet-frozen-stage": RESNET | GROUPS | SGD | {"MODEL.BACKBONE.FROZEN_STAGES": 1},
}


@pytest.mark.parametrize("case", CASES)
def test_updates_match_torch_optim(baton, inputs, case):
    comparisons = check_parity(baton, inputs | CASES[case])
    print(f"\n{case}\n{format_summary(comparisons)}")
    assert any(c.name.startswith("backbone.") for c in comparisons if c.group == "optimizer")
    assert all(c.passed for c in comparisons), format_summary(comparisons)
    if case.startswith("vit"):
        # Without ReLUs, the backbone needs no wider tolerance.
        assert all(c.error <= max(1e-3, 4 * c.reference_error) for c in comparisons)


@pytest.mark.parametrize("backbone", [VIT, RESNET], ids=["vit", "resnet"])
def test_the_reference_has_timms_groups(baton, backbone, tmp_path):
    settings = backbone | {
        "TRAIN.LAYER_DECAY": 0.8,
        "TRAIN.WEIGHT_DECAY": 0.05,
        "TRAIN.NO_WEIGHT_DECAY": TIMM_EXCLUSIONS,
    }
    config = Config(baton.resolve_config(write_config(tmp_path / "groups.toml", settings)))
    model = Network(config)
    if backbone is VIT:
        timm_model = timm.models.VisionTransformer(embed_dim=48, depth=3, num_heads=3)
    else:
        timm_model = timm.create_model("resnet18")

    def get_options_by_name(groups, module):
        names = {parameter: name for name, parameter in module.named_parameters()}
        return {
            names[parameter]: (group["lr_scale"], group["weight_decay"])
            for group in groups
            for parameter in group["params"]
        }

    groups = list_parameter_groups(config, model, [name for name, _ in model.named_parameters()])
    exclusions = timm_model.no_weight_decay() if backbone is VIT else ()
    expected = get_options_by_name(
        param_groups_layer_decay(timm_model, 0.05, exclusions, layer_decay=0.8), timm_model
    )
    classifier = "head" if backbone is VIT else "fc"
    assert [expected.pop(f"{classifier}.{name}")[0] for name in ("weight", "bias")] == [1, 1]
    assert get_options_by_name(groups, model.backbone) == expected
