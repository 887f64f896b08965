"""The equivalent of `baton eval`, for HMR and classification."""

from argparse import Namespace

from reference.classify import ImageDataset
from reference.commands.checkpoint import use_checkpoint_weights
from reference.inference import create_inference_function
from reference.loader import create_data_loader, list_sample_requests
from reference.training_context import TrainingContext


def run_subcommand(context: TrainingContext, _: Namespace) -> dict[str, float]:
    if context.config["MODEL.TASK"] == "hmr":
        dataset = context.create_crop_dataset("VAL")
        loader = create_data_loader(dataset, list_sample_requests(dataset), context.device)
    else:
        images = ImageDataset(context, "VAL")
        loader = create_data_loader(images, range(len(images)), context.device)
    # The workers start while the model loads.
    batch_iterator = iter(loader)
    with use_checkpoint_weights(context):
        trainer = context.create_trainer()
    create_inference_function(trainer)
    if mode := context.execution_mode.inference_compile_mode:
        trainer.model.compile(mode=mode, dynamic=False)
    return trainer.validate(batch_iterator)
