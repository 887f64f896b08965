//! SSD's components against OpenCV, pycocotools and naive implementations, and the task's datasets.

mod augment;
mod average_precision;
mod datasets;
mod matching;
mod model;
mod output;
mod priors;
mod support;
