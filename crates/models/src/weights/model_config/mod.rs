//! The architecture and the normalization that timm and `transformers` publish beside a model's
//! weights.

mod timm;
mod transformers;

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use baton_config::{Architecture, ColorFormat, Config, NORMALIZATION_KEYS, Task};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::hub;

const CONFIG_FILE: &str = "config.json";
/// The extensions of the weight files that both libraries write.
const WEIGHTS_EXTENSIONS: [&str; 3] = [".safetensors", ".bin", ".index.json"];

/// The mean and the standard deviation of red, green and blue, on a scale of 0 to 1.
type Normalization = [[f64; 3]; 2];

/// The `config.json` of a timm or `transformers` model.
pub struct ModelConfig {
    location: String,
    library: Library,
    values: Value,
}

#[derive(Clone, Copy)]
enum Library {
    Timm,
    Transformers,
}

impl ModelConfig {
    /// The config of the weights at `location`: a hub repository, a directory, or a file in one.
    /// `None` if they have no config of either library.
    pub fn read(location: &str) -> Result<Option<Self>> {
        let Some(values) = read_json::<Value>(location, CONFIG_FILE)? else {
            return Ok(None);
        };
        let library = match (values.get("architecture"), values.get("model_type")) {
            (Some(_), _) => Library::Timm,
            (None, Some(_)) => Library::Transformers,
            (None, None) => return Ok(None),
        };
        Ok(Some(Self {
            location: location.into(),
            library,
            values,
        }))
    }

    /// `config` with its unset architecture keys taken from this model. Fails if a key contradicts
    /// the model, or if no backbone implements it.
    pub fn apply_architecture(&self, config: &Config) -> Result<Config> {
        let architecture = self.parse_architecture().with_context(|| {
            format!(
                "{} is not a supported ResNet, ViT or DINOv2 model",
                self.location
            )
        });
        match architecture {
            // A custom task may implement the architecture itself.
            Err(_) if config.model.task == Task::Custom => Ok(config.clone()),
            architecture => Ok(config.with_architecture(architecture?, &self.location)?),
        }
    }

    /// `config` with its unset mean and standard deviation taken from this model.
    pub fn apply_normalization(&self, config: &Config) -> Result<Config> {
        if !Self::needs_normalization(config) {
            return Ok(config.clone());
        }
        let normalization = match self.library {
            Library::Timm => timm::parse_normalization(&self.values),
            Library::Transformers => transformers::read_normalization(&self.values, &self.location),
        };
        let normalization = normalization.with_context(|| {
            let [mean_key, std_key] = NORMALIZATION_KEYS;
            format!(
                "cannot use the normalization of {}, which is not needed if {mean_key} and {std_key} are set",
                self.location
            )
        })?;
        let mut values = Vec::new();
        for (key, mut channels) in NORMALIZATION_KEYS
            .into_iter()
            .zip(normalization.into_iter().flatten())
        {
            if config.model.color_format == ColorFormat::Bgr {
                channels.reverse();
            }
            values.extend((!config.is_set(key)).then(|| (key, json!(channels))));
        }
        Ok(config.with_values(values)?)
    }

    /// Whether `config` uses a mean or a standard deviation that it does not set.
    pub fn needs_normalization(config: &Config) -> bool {
        !NORMALIZATION_KEYS.iter().all(|key| config.is_set(key))
            && (config.model.pixel_mean.or(config.model.pixel_scale)).is_none()
            && !config.train.normalize_per_image
    }

    fn parse_architecture(&self) -> Result<Architecture> {
        match self.library {
            Library::Timm => timm::parse_architecture(&self.values),
            Library::Transformers => transformers::parse_architecture(&self.values),
        }
    }
}

/// Parses the file `name` beside the weights at `location`, if it exists.
fn read_json<T: DeserializeOwned>(location: &str, name: &str) -> Result<Option<T>> {
    let local_path = Path::new(location);
    let path = match location.strip_prefix(hub::SCHEME) {
        Some(repository) => hub::fetch_file(repository, name)?,
        None if local_path.is_dir() => Some(local_path.join(name)),
        None => (WEIGHTS_EXTENSIONS.iter())
            .any(|extension| location.ends_with(extension))
            .then(|| local_path.with_file_name(name)),
    };
    let Some(path) = path.filter(|path| path.is_file()) else {
        return Ok(None);
    };
    let bytes = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    // `decode` handles the byte order mark that an editor may have added.
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .with_context(|| format!("cannot parse {}", path.display()))
}

/// The value of `key` in the JSON object `values`, unless it is absent or null.
fn parse_field<T: DeserializeOwned>(values: &Value, key: &str) -> Result<Option<T>> {
    Option::<T>::deserialize(&values[key])
        .with_context(|| format!("{key} has the invalid value {}", values[key]))
}

/// Fails unless each key is absent, null or has its expected value.
fn check_fields(values: &Value, expected_values: &[(&str, Value)]) -> Result<()> {
    for (key, expected) in expected_values {
        let actual = &values[*key];
        let is_equal =
            actual == expected || actual.is_number() && actual.as_f64() == expected.as_f64();
        ensure!(
            actual.is_null() || is_equal,
            "its {key} is {actual}, expected {expected}"
        );
    }
    Ok(())
}

/// The side of square patches, which `patch_size` states as one number or as two.
fn parse_patch_size(values: &Value) -> Result<Option<usize>> {
    match values["patch_size"].is_array() {
        true => match parse_field::<[usize; 2]>(values, "patch_size")? {
            Some([height, width]) if height != width => {
                bail!("its patches of {height}x{width} pixels are not square")
            }
            sides => Ok(sides.map(|[side, _]| side)),
        },
        false => parse_field(values, "patch_size"),
    }
}

/// The `NUM_LAYERS` of the ResNet with these blocks in its four stages.
fn find_resnet_layer_count(is_bottleneck: bool, block_counts: &[usize]) -> Result<usize> {
    let mut variants = crate::backbone::RESNET_VARIANTS.into_iter();
    let variant =
        variants.find(|variant| (variant.1, &variant.2[..]) == (is_bottleneck, block_counts));
    let (layer_count, ..) = variant.with_context(|| {
        format!("its stages have {block_counts:?} blocks, expected those of ResNet-18, 34, 50, 101 or 152")
    })?;
    Ok(layer_count)
}
