//! The library's public API. The workspace's other `pub` items are internal to Baton.

/// The run's configuration, including user-defined keys.
pub mod config {
    pub use baton_config::{Config, DatasetEntry, DatasetKind, Error, Settings, Size, Split};
}

/// Datasets. Implement [`Dataset`](crate::data::Dataset) directly, or join a [`Source`](crate::data::Source) and
/// a [`Recipe`](crate::data::Recipe) with [`Mix::open`](crate::data::Mix::open).
pub mod data {
    pub use baton_data::{
        Dataset, Digester, Image, Mix, Part, Recipe, Region, RequiredRegion, SampleId, Source,
    };

    /// The deterministic random number generator of sampling and augmentation.
    pub mod random {
        pub use baton_data::random::Rng;
    }

    /// Resizes a region of an [`Image`](crate::data::Image), decoding only that region.
    pub mod resize {
        pub use baton_data::resize::{Filter, resize};
    }

    /// Applies an affine transform to an [`Image`](crate::data::Image), decoding only the region that it reads.
    pub mod warp {
        pub use baton_data::warp::{Border, WarpOptions, warp};
    }
}

/// The differentiable operations of [`Pass::ops`](crate::models::Pass::ops), and convolution geometry.
pub mod kernels {
    pub use baton_kernels::{Ops, Window};
}

/// Layers and backbones, and the declaration of their parameters.
pub mod models {
    pub use baton_models::{
        Backbone, BatchNorm, Builder, Conv, ConvNorm, Dropout, FeatureMapShape, FlatParameters,
        GroupOptions, ImageEncoder, Init, LayerNorm, Linear, Noise, Param, ParameterKind, Pass,
    };
}

/// The [`Task`](crate::trainer::Task) trait, and the types in its methods' signatures.
pub mod trainer {
    pub use baton_trainer::{
        Attribute, CustomNode, Metrics, Named, Output, PredictionInput, PredictionResult,
        PredictionTable, Sample, Task, TaskFactory, Term, with_classes,
    };
}
