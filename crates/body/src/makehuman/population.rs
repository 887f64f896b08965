//! Random adults, as weighted sums of MakeHuman's blend shapes.

use anyhow::Result;
use baton_data::random::Rng;
use glam::Vec3;
use rayon::prelude::*;

use super::assets::Assets;

const ADULT_COUNT: u64 = 160;
/// The standard deviation of stature within a gender, in meters.
const STATURE_DEVIATION: f32 = 0.07;
/// The change of stature by the blend shapes `minheight` and `maxheight`, in meters.
const STATURE_CHANGES: [f32; 2] = [-0.37, 0.72];

/// The vertices of each adult, symmetric and in meters. `positions` are those of the base mesh.
pub fn sample_adults(
    assets: &Assets,
    positions: &[Vec3],
    mirror_vertices: &[usize],
) -> Result<Vec<Vec<Vec3>>> {
    let adults: Vec<_> = (0..ADULT_COUNT).map(sample_target_weights).collect();
    let targets: Vec<_> = (adults[0].par_iter())
        .map(|(name, _)| assets.read_target(name))
        .collect();
    let targets = targets.into_iter().collect::<Result<Vec<_>>>()?;
    let compute_vertices = |target_weights: &Vec<(String, f32)>| {
        let mut vertices = positions.to_vec();
        for (offsets, &(_, weight)) in targets.iter().zip(target_weights) {
            if weight != 0.0 {
                for (vertex, offset) in vertices.iter_mut().zip(offsets) {
                    *vertex += weight * offset;
                }
            }
        }
        (vertices.iter().zip(mirror_vertices))
            .map(|(vertex, &mirror)| {
                0.1 * vertex.midpoint(vertices[mirror] * Vec3::new(-1.0, 1.0, 1.0))
            })
            .collect()
    };
    Ok(adults.par_iter().map(compute_vertices).collect())
}

/// The weight of every blend shape for the adult `index`. The names and their order are constant.
fn sample_target_weights(index: u64) -> Vec<(String, f32)> {
    let rng = &mut Rng::new(0, "makehuman adult", index, 0);
    let androgyny = rng.range(0.0, 0.2);
    let maleness = if index.is_multiple_of(2) {
        androgyny
    } else {
        1.0 - androgyny
    };
    let oldness = rng.uniform().powi(2);
    let ancestry_weights = [(); 3].map(|()| rng.uniform().powi(2) + 0.01);
    let ancestry_sum: f32 = ancestry_weights.iter().sum();
    // A parameter from -1 to 1 blends the lower or the upper extreme with the average.
    let mut sample_levels = |deviation: f32| {
        let value = (deviation * rng.normal()).clamp(-1.0, 1.0);
        [
            ("min", (-value).max(0.0)),
            ("average", 1.0 - value.abs()),
            ("max", value.max(0.0)),
        ]
    };
    let [muscle_levels, weight_levels] = [0.5, 0.6].map(&mut sample_levels);
    let [(_, uncommon), _, (_, ideal)] = sample_levels(0.5);
    let stature_change = STATURE_DEVIATION * rng.normal();
    let [short, tall] = STATURE_CHANGES.map(|change| (stature_change / change).max(0.0));

    let mut targets = Vec::new();
    for (gender, gender_weight) in [("female", 1.0 - maleness), ("male", maleness)] {
        for (age, age_weight) in [("young", 1.0 - oldness), ("old", oldness)] {
            let group_weight = gender_weight * age_weight;
            for (ancestry, weight) in ["african", "asian", "caucasian"]
                .iter()
                .zip(ancestry_weights)
            {
                targets.push((
                    format!("{ancestry}-{gender}-{age}"),
                    group_weight * weight / ancestry_sum,
                ));
            }
            for (muscle, muscle_weight) in muscle_levels {
                for (mass, mass_weight) in weight_levels {
                    let stem = format!("{gender}-{age}-{muscle}muscle-{mass}weight");
                    let weight = group_weight * muscle_weight * mass_weight;
                    targets.extend([
                        (format!("universal-{stem}"), weight),
                        (format!("height/{stem}-minheight"), weight * short),
                        (format!("height/{stem}-maxheight"), weight * tall),
                        (
                            format!("proportions/{stem}-uncommonproportions"),
                            weight * uncommon,
                        ),
                        (
                            format!("proportions/{stem}-idealproportions"),
                            weight * ideal,
                        ),
                    ]);
                }
            }
        }
    }
    targets
}
