//! The built-in tasks. Each declares its keys in one module, and has one entry in `register_tasks!`.

mod classify;
mod detect;
mod hmr;
mod schema;

pub use classify::*;
pub use detect::*;
pub use hmr::*;
pub(crate) use hmr::{LOSS_WEIGHT_ALIASES, record_summed_batch_size};
pub(crate) use schema::{DatasetSchema, PathUse, TaskSchema};

// The order of the sections is their order in a saved config.
schema::register_tasks! {
    /// Human mesh recovery.
    Hmr = "hmr", hmr::SCHEMA,
    sections {
        /// The body model.
        smpl: Smpl,
        /// The hand model of `MODEL.MANO_HEAD`.
        mano: Mano,
        /// The weight of each loss term; 0 disables the term.
        loss_weights: LossWeights,
        /// The camera, evaluation and logged images.
        extra: Extra,
    }
    datasets {
        /// An npz file of SPIN, ProHMR or HMR 2.0, and an image directory; or tar shards.
        ImageDataset = "ImageDataset",
        /// A COCO keypoint JSON file, and an image directory.
        CocoKeypoints = "CocoKeypoints",
    }

    /// Single-label or multi-label classification.
    Classify = "classify", classify::SCHEMA,
    sections {
        /// Classification: the loss and the image transforms.
        classify: Classify,
    }
    datasets {
        /// A directory with one subdirectory of images per class.
        ImageFolder = "ImageFolder",
        /// A text file of image names and labels in MNN's format, and an image directory.
        ImageList = "ImageList",
    }

    /// Object detection with SSD.
    Detect = "detect", detect::SCHEMA,
    sections {
        /// Detection: SSD's priors, loss and output.
        detect: Detect,
    }
    datasets {
        /// Pascal VOC's XML files and images.
        Voc = "Voc",
        /// A COCO JSON file of boxes, and an image directory.
        CocoBoxes = "CocoBoxes",
    }
}
