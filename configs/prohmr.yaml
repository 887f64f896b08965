# ProHMR: resnet50.yaml with a conditional flow over poses instead of the regressor.
# The defaults of MODEL.FLOW and LOSS_WEIGHTS are ProHMR's values.
BASE: resnet50.yaml
MODEL:
  FLOW:
    NUM_LAYERS: 4
