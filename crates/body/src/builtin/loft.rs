//! Builds closed, skinned tubes through elliptical cross-sections.

use std::f32::consts::TAU;

use glam::Vec3;

use crate::body::SparseRow;
use crate::joint::JOINT_COUNT;
use crate::joint::Side;

/// The groups of tubes that the shape directions move differently.
#[derive(Clone, Copy, PartialEq)]
pub enum BodyPart {
    Torso,
    Head,
    Arm,
    Leg,
}

/// Skinning weights, as (left or midline joint, weight).
pub type SkinWeights = &'static [(usize, f32)];

/// A cross-section: its center, its two radii (the first along [`Loft::radial_direction`]) and its skinning weights.
pub struct Ring(pub [f32; 3], pub [f32; 2], pub SkinWeights);

/// A tube on the left side or the midline, closed by a point at each end.
pub struct Loft<'a> {
    pub part: BodyPart,
    /// Vertices per ring; even, so that each has an opposite.
    pub ring_vertex_count: usize,
    /// The direction in which the rings follow each other.
    pub axis_direction: Vec3,
    /// The direction from a ring's center to its first vertex.
    pub radial_direction: Vec3,
    pub base: [f32; 3],
    pub rings: &'a [Ring],
    pub tip: [f32; 3],
}

pub struct Vertex {
    pub position: Vec3,
    /// The center of the vertex's ring, which girth is measured from.
    pub ring_center: Vec3,
    pub part: BodyPart,
    pub weights: [f32; JOINT_COUNT],
}

#[derive(Default)]
pub struct Mesh {
    pub vertices: Vec<Vertex>,
    pub faces: Vec<[u32; 3]>,
}

/// The vertex indices of a loft in the mesh.
#[derive(Clone, Copy)]
pub struct Tube {
    pub base: usize,
    pub tip: usize,
    ring_vertex_count: usize,
}

impl Tube {
    /// The index of vertex `angular_index` of ring `ring_index`, wrapping around.
    pub fn get_vertex_index(self, ring_index: usize, angular_index: usize) -> usize {
        self.base + 1 + ring_index * self.ring_vertex_count + angular_index % self.ring_vertex_count
    }

    /// A point on a ring's first diameter: 1 is the first vertex and -1 its opposite.
    /// Two vertices are enough, and the loss skins only the vertices that keypoints reference.
    pub fn get_diameter_point(self, ring_index: usize, offset: f32) -> SparseRow {
        vec![
            (self.get_vertex_index(ring_index, 0), 0.5 + 0.5 * offset),
            (
                self.get_vertex_index(ring_index, self.ring_vertex_count / 2),
                0.5 - 0.5 * offset,
            ),
        ]
    }

    pub fn get_center(self, ring_index: usize) -> SparseRow {
        self.get_diameter_point(ring_index, 0.0)
    }
}

impl Mesh {
    /// Adds a loft as it is described, or its mirror image for the right side.
    pub fn add_loft(&mut self, loft: &Loft, side: Side) -> Tube {
        let base = self.vertices.len();
        let last_ring_index = loft.rings.len() - 1;
        let tube = Tube {
            base,
            tip: base + 1 + loft.rings.len() * loft.ring_vertex_count,
            ring_vertex_count: loft.ring_vertex_count,
        };

        let mirror = Vec3::new(if side == Side::Left { 1.0 } else { -1.0 }, 1.0, 1.0);
        let mut add_vertex = |ring_center: [f32; 3], offset: Vec3, skin_weights: SkinWeights| {
            let mut weights = [0.0; JOINT_COUNT];
            for &(joint, weight) in skin_weights {
                weights[side.get_joint(joint)] = weight;
            }
            let ring_center = Vec3::from(ring_center) * mirror;
            self.vertices.push(Vertex {
                position: ring_center + offset * mirror,
                ring_center,
                part: loft.part,
                weights,
            });
        };
        add_vertex(loft.base, Vec3::ZERO, loft.rings[0].2);
        let second_axis = loft.axis_direction.cross(loft.radial_direction);
        for &Ring(center, [first_radius, second_radius], skin_weights) in loft.rings {
            for angular_index in 0..loft.ring_vertex_count {
                let (sin, cos) =
                    (TAU * angular_index as f32 / loft.ring_vertex_count as f32).sin_cos();
                add_vertex(
                    center,
                    loft.radial_direction * first_radius * cos + second_axis * second_radius * sin,
                    skin_weights,
                );
            }
        }
        add_vertex(loft.tip, Vec3::ZERO, loft.rings[last_ring_index].2);

        let mut add_face = |[a, b, c]: [usize; 3]| {
            let outward = if side == Side::Left {
                [a, b, c]
            } else {
                [a, c, b]
            };
            self.faces.push(outward.map(|vertex| vertex as u32));
        };
        for angular_index in 0..loft.ring_vertex_count {
            add_face([
                tube.base,
                tube.get_vertex_index(0, angular_index + 1),
                tube.get_vertex_index(0, angular_index),
            ]);
            for ring_index in 0..last_ring_index {
                let [a, b] = [angular_index, angular_index + 1]
                    .map(|angular_index| tube.get_vertex_index(ring_index, angular_index));
                let [d, c] = [angular_index, angular_index + 1]
                    .map(|angular_index| tube.get_vertex_index(ring_index + 1, angular_index));
                // Alternating diagonals make the triangles of a midline tube symmetric too.
                let triangles = if angular_index % 2 == 0 {
                    [[a, b, c], [a, c, d]]
                } else {
                    [[a, b, d], [b, c, d]]
                };
                triangles.into_iter().for_each(&mut add_face);
            }
            add_face([
                tube.tip,
                tube.get_vertex_index(last_ring_index, angular_index),
                tube.get_vertex_index(last_ring_index, angular_index + 1),
            ]);
        }
        tube
    }
}
