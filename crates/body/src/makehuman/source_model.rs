//! MakeHuman's mesh, rig and population, from which a body or a hand is extracted.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use glam::{Mat3, Quat, Vec3};

use super::assets::{Assets, Bone, VERTEX_COUNT};
use super::pca::compute_principal_components;
use super::population::sample_adults;
use crate::body::{ModelArrays, SparseRow};
use crate::rig::Rig;
use crate::{BETA_COUNT, Body};

pub struct SourceModel {
    triangles: Vec<[usize; 3]>,
    mirror_vertices: Vec<usize>,
    groups: BTreeMap<String, Vec<usize>>,
    bones: BTreeMap<String, Bone>,
    bone_weights: BTreeMap<String, Vec<(usize, f32)>>,
    adults: Vec<Vec<Vec3>>,
    /// The mean of `adults`.
    pub mean_positions: Vec<Vec3>,
}

/// The part of a [`SourceModel`] that becomes a model. Vertex indices refer to the source.
pub struct Extraction {
    pub rig: &'static Rig,
    /// Each joint's bone. Parents precede their children.
    pub bones: Vec<String>,
    /// Each joint's rotation in world coordinates, from MakeHuman's pose to the model's rest pose.
    pub rest_rotations: Vec<Quat>,
    pub root_position: Vec3,
    /// Ascending.
    pub vertices: Vec<usize>,
    /// `[source vertices, joints]`, of which each row has a positive sum.
    pub weights: Vec<Vec<f32>>,
    pub keypoint_vertices: Vec<usize>,
}

impl SourceModel {
    pub fn read(assets: &Assets) -> Result<Self> {
        let (mesh, mirror_vertices) = (assets.read_mesh()?, assets.read_mirror_vertices()?);
        let adults = sample_adults(assets, &mesh.positions, &mirror_vertices)?;
        let compute_mean = |vertex_index: usize| {
            adults.iter().map(|adult| adult[vertex_index]).sum::<Vec3>() / adults.len() as f32
        };
        Ok(Self {
            mean_positions: (0..VERTEX_COUNT).map(compute_mean).collect(),
            triangles: mesh.triangles,
            mirror_vertices,
            groups: assets.read_vertex_groups()?,
            bones: assets.read_bones()?,
            bone_weights: assets.read_weights()?,
            adults,
        })
    }

    pub fn get_group(&self, name: &str) -> Result<&[usize]> {
        let group = self.groups.get(name).filter(|group| !group.is_empty());
        Ok(group.with_context(|| format!("the mesh has no vertex group {name:?}"))?)
    }

    fn get_bone(&self, name: &str) -> Result<&Bone> {
        (self.bones.get(name)).with_context(|| format!("the rig game_engine has no bone {name:?}"))
    }

    /// The start and the end of `bone` in the mean shape.
    pub fn locate_bone(&self, bone: &str) -> Result<[Vec3; 2]> {
        let Bone { head, tail, .. } = self.get_bone(bone)?;
        let locate_group = |group| {
            Ok::<_, anyhow::Error>(compute_centroid(
                &self.mean_positions,
                self.get_group(group)?,
            ))
        };
        Ok([
            locate_group(&head.cube_name)?,
            locate_group(&tail.cube_name)?,
        ])
    }

    /// The index in `bones` of `bone` or of its nearest ancestor there.
    pub fn find_joint(&self, bones: &[String], bone: &str) -> Option<usize> {
        std::iter::successors(Some(bone), |&name| Some(&self.bones.get(name)?.parent))
            .take(self.bones.len())
            .find_map(|name| bones.iter().position(|joint_bone| joint_bone == name))
    }

    /// Symmetric skinning weights, `[source vertices, joint_count]`. `get_joint` gives a bone's joint.
    pub fn merge_weights(
        &self,
        joint_count: usize,
        get_joint: impl Fn(&str) -> Option<usize>,
    ) -> Vec<Vec<f32>> {
        let mut weights = vec![vec![0.0; joint_count]; VERTEX_COUNT];
        for (bone, terms) in &self.bone_weights {
            let mirror_bone = match bone.rsplit_once('_') {
                Some((stem, "l")) => format!("{stem}_r"),
                Some((stem, "r")) => format!("{stem}_l"),
                _ => bone.clone(),
            };
            let (joint, mirror_joint) = (get_joint(bone), get_joint(&mirror_bone));
            for &(vertex, weight) in terms {
                for (vertex, joint) in [
                    (vertex, joint),
                    (self.mirror_vertices[vertex], mirror_joint),
                ] {
                    if let Some(joint) = joint {
                        weights[vertex][joint] += 0.5 * weight;
                    }
                }
            }
        }
        weights
    }

    /// Builds the model. Its joints are appended to the mesh as vertices of no face, which makes the
    /// joint regressor exact. `build_extra_regressor` gets that regressor.
    pub fn extract(
        &self,
        extraction: &Extraction,
        build_extra_regressor: impl Fn(&[SparseRow]) -> Vec<SparseRow>,
    ) -> Result<Body> {
        let Extraction {
            rig,
            bones,
            vertices,
            ..
        } = extraction;
        let find_vertex = |source_vertex: &usize| vertices.binary_search(source_vertex).ok();
        let mut weights = Vec::new();
        for &vertex in vertices {
            let row = &extraction.weights[vertex];
            let sum: f32 = row.iter().sum();
            ensure!(sum > 0.0, "vertex {vertex} has no skinning weight");
            weights.push(row.iter().map(|weight| weight / sum).collect());
        }
        let (mut joint_groups, mut parents) = (Vec::new(), Vec::new());
        for (joint, name) in bones.iter().enumerate() {
            let bone = self.get_bone(name)?;
            let parent = self.find_joint(&bones[..joint], &bone.parent);
            ensure!(
                parent.is_some() == (joint > 0),
                "the bone {name} is not below {}",
                bones[0]
            );
            parents.push(parent);
            joint_groups.push(self.get_group(&bone.head.cube_name)?);
            weights.push(
                (0..bones.len())
                    .map(|other| f32::from(other == joint))
                    .collect(),
            );
        }
        let joint_regressor: Vec<_> = (vertices.len()..weights.len())
            .map(|vertex| vec![(vertex, 1.0)])
            .collect();

        let select_coordinates = |adult: &Vec<Vec3>| {
            let joints = joint_groups
                .iter()
                .map(|group| compute_centroid(adult, group));
            let shift = extraction.root_position - compute_centroid(adult, joint_groups[0]);
            let points = vertices.iter().map(|&vertex| adult[vertex]).chain(joints);
            points
                .flat_map(|point| (point + shift).to_array())
                .collect()
        };
        let components = compute_principal_components(
            self.adults.iter().map(select_coordinates).collect(),
            BETA_COUNT,
        );
        let keypoint_vertices: Vec<_> = (extraction.keypoint_vertices.iter().map(find_vertex))
            .collect::<Option<_>>()
            .context("a keypoint's vertex is not part of the surface")?;
        let faces: Vec<_> = (self.triangles.iter())
            .filter_map(|[a, b, c]| {
                Some(
                    [find_vertex(a)?, find_vertex(b)?, find_vertex(c)?].map(|vertex| vertex as u32),
                )
            })
            .collect();
        let create_body = |mean: &[f32], directions: &[Vec<f32>]| {
            let arrays = ModelArrays {
                skeleton: rig.skeleton,
                template: mean.as_chunks().0.to_vec(),
                shape_dirs: (0..mean.len())
                    .flat_map(|index| directions.iter().map(move |direction| direction[index]))
                    .collect(),
                pose_dirs: None,
                weights: weights.clone(),
                extra_regressor: build_extra_regressor(&joint_regressor),
                joint_regressor: joint_regressor.clone(),
                parents: parents.clone(),
                faces: faces.clone(),
                keypoint_joints: rig.list_keypoint_joints(),
                keypoint_vertices: keypoint_vertices.clone(),
            };
            Body::new(rig, arrays)
        };

        // For fixed rotations, skinning is linear in the shape, so each direction is posed once.
        let source_body = create_body(&components.mean, &components.directions);
        let world_rotations = &extraction.rest_rotations;
        let rotations: Vec<_> = (world_rotations.iter().zip(&parents))
            .map(|(&rotation, parent)| {
                parent.map_or(rotation, |parent| {
                    world_rotations[parent].inverse() * rotation
                })
            })
            .map(Mat3::from_quat)
            .collect();
        let pose_coordinates = |betas: &[f32]| -> Vec<f32> {
            source_body
                .pose(&rotations, betas)
                .vertices
                .iter()
                .flat_map(Vec3::to_array)
                .collect()
        };
        let mean = pose_coordinates(&[0.0; BETA_COUNT]);
        ensure!(
            mean.iter().all(|value| value.is_finite()),
            "the rig has a bone of length zero"
        );
        let pose_direction = |beta: usize| {
            let betas: [f32; BETA_COUNT] = std::array::from_fn(|other| f32::from(other == beta));
            pose_coordinates(&betas)
                .iter()
                .zip(&mean)
                .map(|(value, mean)| value - mean)
                .collect()
        };
        Ok(create_body(
            &mean,
            &(0..BETA_COUNT).map(pose_direction).collect::<Vec<_>>(),
        ))
    }
}

fn compute_centroid(positions: &[Vec3], vertices: &[usize]) -> Vec3 {
    vertices
        .iter()
        .map(|&vertex| positions[vertex])
        .sum::<Vec3>()
        / vertices.len() as f32
}
