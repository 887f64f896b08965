//! The vertex errors, against Burn's autodiff of their portable implementation.

use super::*;
use crate::mesh as portable_mesh;

pub fn run_vertex_errors(fixture: &mut Fixture) -> Vec<Vec<f32>> {
    let (sample_count, vertex_count) = (fixture.rng.usize(1..40), fixture.rng.usize(1..220));
    let joint_count = fixture.rng.choice([2, 16, 24, 55]).unwrap();
    let weights = (0..vertex_count * joint_count)
        .map(|_| (fixture.rng.i32(-24..8).max(0) as f32) / 8.0)
        .collect();
    let dims = [3 * vertex_count, 12 * joint_count].map(|row_count| [row_count, sample_count]);
    let inputs = VertexErrorInputs {
        targets: UnskinnedMeshes {
            rest_vertices: fixture.draw_floats(dims[0]),
            transforms: fixture.draw_floats(dims[1]),
        },
        skinning_weights: create_tensor(
            weights,
            [vertex_count, joint_count],
            &fixture.backend.device(),
        ),
    };
    let mut case = GradientCase::new(fixture);
    let [rest_vertices, transforms] = dims.map(|dims| case.create_leaf(dims, 1.0));
    let errors = match &case.ops {
        Some(ops) => ops.compute_vertex_errors(
            UnskinnedMeshes {
                rest_vertices,
                transforms,
            },
            &inputs,
        ),
        None => portable_mesh::compute_vertex_errors([rest_vertices, transforms], &inputs),
    };
    case.collect_results(errors)
}

#[test]
fn vertex_errors_match_their_portable_implementation() {
    compare_within(12, |_| 2e-5, run_vertex_errors);
}
