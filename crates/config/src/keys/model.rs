//! The `MODEL` section.

use super::Backbone;
use crate::field::ChannelValues;
use crate::schema::{choice, section};
use crate::{CameraModel, DecoderHead, FcHead, Flow, Head, Size, Task};

choice! {
    /// The channels of the network's input.
    pub enum ColorFormat {
        /// Red, green and blue.
        Rgb = "rgb",
        /// Blue, green and red.
        Bgr = "bgr",
        /// `(19 R + 38 G + 7 B) / 64`, in all three channels.
        Gray = "gray",
    }
}

section! {
    /// The `MODEL` section.
    pub struct Model {
        /// The learning task.
        task: Task = "hmr", Any, Fixed;
        /// Initial weights for the entire model: a safetensors or PyTorch file, a checkpoint
        /// directory or `hf://OWNER/NAME[@REVISION]`. A resumed run uses its checkpoint's weights.
        weights: Option<String> = "null", Any, Free;
        /// The side of the square crop, in pixels.
        image_size: usize = "224", Between(8, 4096), Fixed;
        /// The input's height, if it is not `IMAGE_SIZE`. Not for `hmr`, whose crops are square.
        resize_height: Option<usize> = "null", Between(8, 4096), Fixed;
        /// The input's width, if it is not `IMAGE_SIZE`.
        resize_width: Option<usize> = "null", Between(8, 4096), Fixed;
        /// A width and a height, such as `[192, 256]`. A person's box is expanded to this aspect ratio before it
        /// is made square. Unset, `[192, 256]` for inference on HMR 2.0's and HaMeR's released weights.
        bbox_shape: Option<[usize; 2]> = "null", Between(1, 4096), Fixed;
        /// The factor by which `predict` enlarges a tight box. Unset, 1.2 for a body and 2 for a hand,
        /// and 1 on HMR 2.0's released weights.
        bbox_padding: Option<f64> = "null", Positive, Free;
        /// The channels of the network's input. Means and scales are in this order.
        color_format: ColorFormat = "rgb", Any, Fixed;
        /// Subtracted from each channel, on a scale of 0 to 1. Unless it is set, a checkpoint or a hub
        /// model supplies it.
        image_mean: [f64; 3] = "[0.485, 0.456, 0.406]", Between(0, 1), Fixed;
        /// Divides each channel after that, on the same scale. Checkpoints and hub models supply it too.
        image_std: [f64; 3] = "[0.229, 0.224, 0.225]", PositiveFraction, Fixed;
        /// MNN's form of the two keys above, which replaces them: the input is
        /// `(pixel - PIXEL_MEAN) * PIXEL_SCALE` for pixels of 0 to 255. Alone, it has a scale of 1.
        pixel_mean: Option<ChannelValues> = "null", Between(0, 255), Fixed;
        /// See `PIXEL_MEAN`. Alone, it has a mean of 0.
        pixel_scale: Option<ChannelValues> = "null", Positive, Fixed;
        /// The names of the classes, in the order of their labels. Unset, they are read from the
        /// training data. Checkpoints store them.
        classes: Vec<String> = "[]", Any, Fixed;
        /// The image encoder.
        backbone: Backbone = "{}", Any, Fixed;
        /// `full_image` gives the head the box's position and size, and projects with each image's
        /// intrinsics, as in CameraHMR. `crop` assumes a camera of `EXTRA.FOCAL_LENGTH` that points at the box.
        camera: CameraModel = "crop", Any, Fixed;
        /// The iterative regressor from image features to pose, shape and camera.
        head: Head = "{}", Any, Fixed;
        /// HMR 2.0's transformer decoder, which replaces `HEAD` when this section is present.
        smpl_head: Option<DecoderHead> = "null", Any, Fixed;
        /// HaMeR's decoder. The presence of this section selects a hand model.
        mano_head: Option<DecoderHead> = "null", Any, Fixed;
        /// ProHMR's conditional flow, which replaces `HEAD` when this section is present and
        /// neither decoder is.
        flow: Option<Flow> = "null", Any, Fixed;
        /// The layers that predict shape and camera alongside the flow.
        fc_head: FcHead = "{}", Any, Fixed;
    }
}

impl Model {
    /// The location of the weights that training starts from.
    pub fn initial_weights(&self) -> Option<&str> {
        (self.weights.as_deref()).or(self.backbone.pretrained_weights.as_deref())
    }

    /// The size of the network's input.
    pub fn size(&self) -> Size {
        Size {
            height: self.resize_height.unwrap_or(self.image_size),
            width: self.resize_width.unwrap_or(self.image_size),
        }
    }

    /// Each channel's mean and standard deviation on a scale of 0 to 1, from either pair of keys.
    pub fn standardization(&self) -> ([f64; 3], [f64; 3]) {
        if self.pixel_mean.is_none() && self.pixel_scale.is_none() {
            return (self.image_mean, self.image_std);
        }
        (
            self.pixel_mean
                .map_or([0.0; 3], |mean| mean.0)
                .map(|mean| mean / 255.0),
            self.pixel_scale
                .map_or([1.0; 3], |scale| scale.0)
                .map(|scale| 1.0 / (255.0 * scale)),
        )
    }
}
