//! A penalty on knees and elbows that bend backward or sideways, which 2D keypoints alone cannot exclude.

use anyhow::{Result, ensure};
use baton_body::{Body, ELBOW, KNEE};
use baton_config::Config;
use baton_kernels::create_tensor;
use baton_trainer::Term;
use burn::tensor::activation::relu;
use burn::tensor::{Device, Tensor};

use super::{Loss, LossInputs};

/// A knee or an elbow. At rest, shins point along -y, forearms along ±x, and the body faces +z.
struct Hinge {
    joint_index: usize,
    /// The entry of the row-major rotation, and its sign, that is the sine of the hyperextension.
    backward_entry: (usize, f32),
    /// The entry that is the sine of the sideways bend.
    sideways_entry: usize,
}

const HINGES: [Hinge; 4] = [
    Hinge {
        joint_index: KNEE,
        backward_entry: (7, -1.0),
        sideways_entry: 1,
    },
    Hinge {
        joint_index: KNEE + 1,
        backward_entry: (7, -1.0),
        sideways_entry: 1,
    },
    Hinge {
        joint_index: ELBOW,
        backward_entry: (6, -1.0),
        sideways_entry: 3,
    },
    Hinge {
        joint_index: ELBOW + 1,
        backward_entry: (6, 1.0),
        sideways_entry: 3,
    },
];

struct JointLimitLoss {
    weight: f64,
    /// Each is `[9 * joints, hinges]`. They map the rotations to the backward and the sideways sines.
    selections: [Tensor<2>; 2],
}

pub fn create_loss(config: &Config, body: &Body, device: &Device) -> Result<Option<Box<dyn Loss>>> {
    let weight = config.loss_weights.joint_limits;
    if weight == 0.0 {
        return Ok(None);
    }
    ensure!(
        body.has_smpl_joints(),
        "{}: LOSS_WEIGHTS.JOINT_LIMITS is {weight}, but the body model does not start with SMPL's 22 body \
         joints; set it to 0",
        config.source()
    );
    let dims = [9 * body.skeleton.joint_count(), HINGES.len()];
    let create_selection = |get_entry: fn(&Hinge) -> (usize, f32)| {
        let mut values = vec![0.0; dims[0] * dims[1]];
        for (column, hinge) in HINGES.iter().enumerate() {
            let (entry_index, sign) = get_entry(hinge);
            values[(9 * hinge.joint_index + entry_index) * HINGES.len() + column] = sign;
        }
        create_tensor(values, dims, device)
    };
    let selections = [
        create_selection(|hinge| hinge.backward_entry),
        create_selection(|hinge| (hinge.sideways_entry, 1.0)),
    ];
    Ok(Some(Box::new(JointLimitLoss { weight, selections })))
}

impl Loss for JointLimitLoss {
    fn list_terms(&self) -> Vec<Term> {
        vec![Term::new("joint_limits", self.weight)]
    }

    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>> {
        let rotations = inputs.rotations().flatten(1, 3);
        let [backward, sideways] =
            (self.selections.clone()).map(|selection| rotations.clone().matmul(selection));
        vec![(relu(backward) + sideways.clone() * sideways).sum_dim(1)]
    }
}
