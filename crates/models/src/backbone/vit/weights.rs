//! Adapts ViT weights from timm's implementation to HMR 2.0's, from one image size to another, and
//! from other libraries' register tokens to timm's.

use anyhow::{Result, ensure};

use super::resample::BicubicFilter;
use crate::ParameterInfo;
use crate::backbone::transformers_names::find_transformers_name;
use crate::files::{LoadScope, ResizedTensor, SourceFile, WeightAdapter};

const POSITION_EMBEDDING: &str = "backbone.pos_embed";
const CLASS_TOKEN: &str = "backbone.cls_token";
const REGISTER_TOKENS: &str = "backbone.reg_token";

/// Under [`LoadScope::Strict`], makes no change that alters the result: inference must run exactly
/// the model that was saved.
#[derive(Debug)]
pub struct VitWeightAdapter {
    /// The model's `[rows, columns]` of patches, which the position embedding's shape does not determine.
    pub patch_grid: [usize; 2],
    pub has_class_token: bool,
    /// If so, the position embedding has no row for the class token.
    pub has_registers: bool,
    pub has_layer_scale: bool,
}

fn has_tensor(file: &SourceFile, suffix: &str) -> bool {
    file.tensors.names().any(|name| name.ends_with(suffix))
}

/// Whether `file` has registers in the layout of DINOv2's repository and `transformers`, where the
/// position embedding has a row for the class token. timm adds that row to the token.
fn has_original_registers(file: &SourceFile) -> bool {
    has_tensor(file, "register_tokens")
}

impl VitWeightAdapter {
    /// Fails if the model would omit a part of the file's network.
    fn check_features(&self, file: &SourceFile) -> Result<()> {
        ensure!(
            self.has_registers || !(has_original_registers(file) || has_tensor(file, "reg_token")),
            "the file has register tokens; set MODEL.BACKBONE.NUM_REGISTERS"
        );
        ensure!(
            self.has_layer_scale
                || !(has_tensor(file, "ls1.gamma") || has_tensor(file, "layer_scale1.lambda1")),
            "the file has layer scale; set MODEL.BACKBONE.LAYER_SCALE to true"
        );
        Ok(())
    }

    /// The file's `[rows, columns]` of patches, which it does not store. timm's grids are square,
    /// and HMR 2.0's are 4:3.
    fn infer_source_grid(
        &self,
        patch_count: usize,
        source_has_class_token: bool,
        stored_name: &str,
    ) -> Option<[usize; 2]> {
        let has_patch_count = |[rows, columns]: &[usize; 2]| rows * columns == patch_count;
        let square_grid = Some([patch_count.isqrt(); 2]).filter(has_patch_count);
        let unchanged_grid = Some(self.patch_grid).filter(has_patch_count);
        let mut portrait_grids = (1..=patch_count).map(|rows| [rows, (3 * rows + 1) / 4]);
        match source_has_class_token {
            true if !stored_name.contains(POSITION_EMBEDDING) => square_grid.or(unchanged_grid),
            true => unchanged_grid.or(square_grid),
            false => unchanged_grid.or(portrait_grids.find(has_patch_count)),
        }
    }

    fn convert_position_embedding(
        &self,
        file: &SourceFile,
        stored_name: &str,
        width: usize,
    ) -> Result<Option<ResizedTensor>> {
        let (dims, mut values) = file.tensors.read_f32(stored_name)?;
        let class_row_count = usize::from(!self.has_registers || has_original_registers(file));
        let patch_count = match dims[..] {
            [1, rows, columns] if rows > class_row_count && columns == width => {
                rows - class_row_count
            }
            _ => return Ok(None),
        };
        let mut patch_values = values.split_off(class_row_count * width);
        if self.has_registers {
            values.clear();
        }
        let (source_has_class_token, [rows, columns]) =
            (has_tensor(file, "cls_token"), self.patch_grid);
        let source_grid = self
            .infer_source_grid(patch_count, source_has_class_token, stored_name)
            .filter(|&grid| {
                file.scope != LoadScope::Strict
                    && (grid != self.patch_grid || source_has_class_token != self.has_class_token)
            });
        let mut description = None;
        if let Some(source_grid @ [source_rows, source_columns]) = source_grid {
            if source_has_class_token && !self.has_class_token {
                // Row 0 was the class token's embedding, and this model would add it to every patch.
                values.fill(0.0);
            }
            let filter = match stored_name.ends_with("position_embeddings") && !self.has_registers {
                true => BicubicFilter::Plain,
                false => BicubicFilter::Antialiased,
            };
            patch_values = filter.resample_grid(&patch_values, source_grid, self.patch_grid, width);
            description = Some(format!(
                "{POSITION_EMBEDDING}, from {source_rows}x{source_columns} patches to {rows}x{columns}"
            ));
        } else if patch_count != rows * columns {
            return Ok(None);
        }
        values.extend(patch_values);
        Ok(Some(ResizedTensor {
            values,
            description,
        }))
    }
}

/// The class token plus its row of the position embedding.
fn embed_class_token(
    file: &SourceFile,
    stored_name: &str,
    width: usize,
) -> Result<Option<ResizedTensor>> {
    let alias = find_transformers_name(POSITION_EMBEDDING, file);
    let embedding_name = file.find_tensor(alias.as_deref().unwrap_or(POSITION_EMBEDDING));
    let (dims, mut values) = file.tensors.read_f32(stored_name)?;
    let Some(embedding_name) = embedding_name.filter(|_| dims == [1, 1, width]) else {
        return Ok(None);
    };
    let (_, embedding) = file.tensors.read_f32(embedding_name)?;
    (values.iter_mut().zip(embedding)).for_each(|(value, addend)| *value += addend);
    Ok(Some(ResizedTensor {
        values,
        description: None,
    }))
}

impl WeightAdapter for VitWeightAdapter {
    fn rename_parameter(&self, name: &str, file: &SourceFile) -> Option<String> {
        if name == REGISTER_TOKENS && has_original_registers(file) {
            return Some("backbone.register_tokens".into());
        }
        let suffix = name.strip_prefix("backbone.last_norm.")?;
        (file.scope != LoadScope::Strict && file.find_tensor(name).is_none())
            .then(|| format!("backbone.norm.{suffix}"))
    }

    fn resize_tensor(
        &self,
        parameter: &ParameterInfo,
        file: &SourceFile,
        stored_name: &str,
    ) -> Result<Option<ResizedTensor>> {
        match parameter.name.as_str() {
            POSITION_EMBEDDING => {
                self.check_features(file)?;
                self.convert_position_embedding(file, stored_name, parameter.dims[2])
            }
            CLASS_TOKEN if has_original_registers(file) => {
                embed_class_token(file, stored_name, parameter.dims[2])
            }
            _ => Ok(None),
        }
    }
}
