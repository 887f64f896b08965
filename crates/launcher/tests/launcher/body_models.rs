//! Body models whose joints and betas differ from those of SMPL, and the scores of evaluation protocols.

use std::collections::BTreeMap;
use std::fs;

use baton_body::export::NpzWriter;
use baton_body::{Body, ModelOptions};
use baton_data::npz::Npz;
use baton_people::SMPL_X;

use crate::run_files::assert_close;
use crate::test_directory::TestDirectory;

const BETA_COUNT: usize = 12;
const SHARED_JOINT_COUNT: usize = 22;
const HEAD_JOINT: usize = 15;
const WRIST_JOINTS: [usize; 2] = [20, 21];

/// Writes the built-in body with SMPL-X's kinematic tree, and `midline_joint_count` more joints on the
/// head. The new joints are mirror-symmetric, and each is at a new vertex that it moves.
fn write_whole_body_model(directory: &TestDirectory, name: &str, midline_joint_count: usize) {
    let (path, body) = (directory.get_path(name), Body::builtin());
    let rest_joints = body.compute_rest_joints(&[]);
    let mut new_joints = Vec::from([0.0, 0.03, -0.03].map(|x| (HEAD_JOINT, [x, 0.05, 0.08])));
    for (wrist, side) in WRIST_JOINTS.into_iter().zip([1.0, -1.0]) {
        for index in 0..15 {
            let previous_joint = SHARED_JOINT_COUNT + new_joints.len() - 1;
            let parent = if index % 3 == 0 {
                wrist
            } else {
                previous_joint
            };
            new_joints.push((
                parent,
                [
                    side * 0.03 * (1 + index % 3) as f32,
                    0.0,
                    0.02 * (index / 3) as f32,
                ],
            ));
        }
    }
    new_joints.extend(vec![(HEAD_JOINT, [0.0, 0.2, 0.0]); midline_joint_count]);
    let joint_count = SHARED_JOINT_COUNT + new_joints.len();
    let vertex_count = body.template.len() + new_joints.len();

    let mut parents = Vec::from_iter(
        body.parents[..SHARED_JOINT_COUNT]
            .iter()
            .map(|parent| parent.unwrap_or(0)),
    );
    let mut template = body.template.clone();
    let mut weights = vec![0.0; vertex_count * joint_count];
    let mut regressor = vec![0.0; joint_count * vertex_count];
    for (vertex, row) in body.weights.iter().enumerate() {
        for (joint, weight) in row.iter().enumerate() {
            // SMPL's hands are merged into its wrists.
            let joint = if joint < SHARED_JOINT_COUNT {
                joint
            } else {
                joint - 2
            };
            weights[vertex * joint_count + joint] += weight;
        }
    }
    for (joint, row) in body.joint_regressor[..SHARED_JOINT_COUNT]
        .iter()
        .enumerate()
    {
        for &(vertex, weight) in row {
            regressor[joint * vertex_count + vertex] += weight;
        }
    }
    let mut anchor = HEAD_JOINT;
    for (parent, offset) in new_joints {
        let (joint, vertex) = (parents.len(), template.len());
        anchor = if parent < SHARED_JOINT_COUNT {
            parent
        } else {
            anchor
        };
        parents.push(parent);
        template.push(std::array::from_fn(|axis| {
            rest_joints[anchor][axis] + offset[axis]
        }));
        (
            weights[vertex * joint_count + joint],
            regressor[joint * vertex_count + vertex],
        ) = (1.0, 1.0);
    }

    body.save(&path).unwrap();
    let saved = Npz::open(&path).unwrap();
    let read_array = |name, axis_count| {
        saved
            .read_floats(name, &vec![None; axis_count])
            .unwrap()
            .values
    };
    let pad_rows = |values: &[f32], width: usize, new_width: usize| {
        let padding = vec![0.0; new_width - width];
        Vec::from_iter(
            values
                .chunks(width)
                .flat_map(|row| [row, &padding].concat()),
        )
    };
    let kinematic_tree = parents
        .iter()
        .copied()
        .chain(0..joint_count)
        .map(|joint| joint as f32);
    let extra_regressor = pad_rows(
        &read_array("joint_regressor_extra", 2),
        body.template.len(),
        vertex_count,
    );
    let arrays = BTreeMap::from([
        (
            "v_template",
            (vec![vertex_count, 3], template.into_flattened()),
        ),
        (
            "shapedirs",
            (
                vec![vertex_count, 3, BETA_COUNT],
                pad_rows(&body.shape_dirs, 10, BETA_COUNT),
            ),
        ),
        (
            "posedirs",
            (vec![vertex_count, 3, 9 * (joint_count - 1)], Vec::new()),
        ),
        ("weights", (vec![vertex_count, joint_count], weights)),
        ("J_regressor", (vec![joint_count, vertex_count], regressor)),
        (
            "kintree_table",
            (vec![2, joint_count], kinematic_tree.collect()),
        ),
        ("f", (vec![body.faces.len(), 3], read_array("f", 2))),
        (
            "keypoint_vertices",
            (vec![11], read_array("keypoint_vertices", 1)),
        ),
        (
            "joint_regressor_extra",
            (vec![19, vertex_count], extra_regressor),
        ),
    ]);
    let mut file = NpzWriter::create(&path).unwrap();
    for (name, (shape, mut values)) in arrays {
        values.resize(shape.iter().product(), 0.0);
        file.write_array(name, &shape, values).unwrap();
    }
    file.finish().unwrap();
}

#[test]
fn smplx_resumes_exactly_and_is_independent_of_world_size() {
    let directory = TestDirectory::new();
    write_whole_body_model(&directory, "smplx.npz", 0);
    let arguments = "SMPL.MODEL_PATH=smplx.npz GENERAL.MIXED_PRECISION=false";
    let uninterrupted = directory.run_training("uninterrupted", arguments);
    directory.run_training("resumed", &format!("{arguments} GENERAL.TOTAL_STEPS=2"));
    let resumed = directory.run_training("resumed", arguments);
    assert_eq!(resumed.read_weights(4), uninterrupted.read_weights(4));

    let two_ranks = directory.run_training(
        "two-ranks",
        &format!("{arguments} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=1"),
    );
    two_ranks.assert_curve_close(&uninterrupted, "train/loss", 1e-4);
    for tag in ["val/mpjpe", "val/pve", "val/pa_pve"] {
        let [actual, expected] =
            [&two_ranks, &uninterrupted].map(|run| *run.read_curve(tag).last().unwrap());
        assert_close(actual, expected, 1e-4);
    }

    directory.assert_command("pack --out packs", 0, &[]);
    directory.assert_command(
        &format!("{arguments} DATASETS.PACKS=packs"),
        2,
        &["baton pack"],
    );
    for (argument, expected_substring) in [
        ("SMPL.NUM_BETAS=13", "found 12 shape directions"),
        (
            "SMPL.MODEL_TYPE=smpl",
            "55 joints is not of SMPL.MODEL_TYPE smpl",
        ),
        (
            "DATASETS.VAL.SYNTH.PROTOCOL=emdb",
            "PROTOCOL needs SMPL's pose",
        ),
        ("DATASETS.VAL.SYNTH.PROTOCOL=freihand", "MODEL.MANO_HEAD"),
        ("DATASETS.TRAIN.SYNTH.PROTOCOL=emdb", "only in DATASETS.VAL"),
    ] {
        directory.assert_command(&format!("{arguments} {argument}"), 2, &[expected_substring]);
    }
}

#[test]
fn a_custom_model_has_the_joints_and_betas_of_its_file() {
    let directory = TestDirectory::new();
    write_whole_body_model(&directory, "custom.npz", 1);
    let body = Body::load(&directory.get_path("custom.npz"), ModelOptions::default()).unwrap();
    // These pairs are derived from the geometry, and those of SMPL-X are a table.
    assert_eq!(
        body.skeleton.joint_flip,
        [SMPL_X.joint_flip, &[55]].concat()
    );
    body.save(&directory.get_path("saved.npz")).unwrap();

    let flow = "MODEL.FLOW.NUM_LAYERS=1 MODEL.FLOW.LAYER_HIDDEN_FEATURES=8 MODEL.FC_HEAD.NUM_FEATURES=8 TRAIN.NUM_TEST_SAMPLES=2";
    directory.run_training(
        "tiny",
        &format!("{flow} SMPL.MODEL_PATH=custom.npz GENERAL.TOTAL_STEPS=1"),
    );
    directory.assert_command(
        &format!("preview --out input.png {flow} SMPL.MODEL_PATH=custom.npz"),
        0,
        &[],
    );
    directory.assert_command(
        &format!("predict input.png {flow} SMPL.MODEL_PATH=saved.npz"),
        0,
        &[],
    );
    let person = &directory.read_predictions()[0]["people"][0];
    let lengths = ["body_pose", "betas"].map(|field| person[field].as_array().unwrap().len());
    assert_eq!(lengths, [55, BETA_COUNT]);
}

#[test]
fn a_new_protocol_or_regressor_starts_a_new_comparison_for_best() {
    let directory = TestDirectory::new();
    let vertex_count = Body::builtin().template.len();
    let write_regressor = |weight: f32| {
        let mut file = NpzWriter::create(&directory.get_path("h36m.npz")).unwrap();
        let values = (0..17 * vertex_count)
            .map(|index| weight * f32::from(index % (vertex_count + 30) == 0));
        file.write_array("arr_0", &[17, vertex_count], values)
            .unwrap();
        file.finish().unwrap();
    };
    // With LR=0 no score improves, so `best` moves only if a score is not compared with the earlier ones.
    let train_until = |step: u64, arguments: &str| {
        directory.run_training(
            "tiny",
            &format!("TRAIN.LR=0 GENERAL.VAL_STEPS=1 GENERAL.TOTAL_STEPS={step} {arguments}"),
        );
        let evaluation = directory.run_eval(&format!("--weights best {arguments}"));
        let weights = evaluation["weights"].as_str().unwrap();
        let best_step = (1..=step).find(|step| weights.contains(&format!("step-{step:08}")));
        (best_step, evaluation["all"]["mpjpe"].as_f64().unwrap())
    };
    let (_, keypoint_error) = train_until(1, "");
    let protocol = "DATASETS.VAL.SYNTH.PROTOCOL=3dpw SMPL.JOINT_REGRESSOR_H36M=h36m.npz";
    write_regressor(10.0);
    let (best_step, protocol_error) = train_until(3, protocol);
    assert!(best_step == Some(2) && protocol_error > keypoint_error);
    write_regressor(20.0);
    let (best_step, doubled_error) = train_until(4, protocol);
    assert_eq!(best_step, Some(4));
    assert_close(doubled_error, 2.0 * protocol_error, 1e-5);
}

#[test]
fn eval_ranks_samples_by_any_metric_and_replaces_only_its_own_files() {
    let directory = TestDirectory::new();
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    for (metric, sign) in [("pa_pve", 1.0), ("pck_0.1", -1.0)] {
        directory.run_eval(&format!("--out out --sort-by {metric}"));
        let text = directory.read_text("out/SYNTH-errors.jsonl");
        let records = text
            .lines()
            .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let errors = Vec::from_iter(records.map(|record| sign * record[metric].as_f64().unwrap()));
        assert!(
            errors.len() == 5 && errors.is_sorted_by(|a, b| a >= b),
            "{errors:?}"
        );
    }
    directory.assert_command(
        "eval --out out --sort-by top1",
        2,
        &["no metric top1", "pa_mpjpe"],
    );
    fs::write(directory.get_path("out/SYNTH-errors.jsonl"), "notes").unwrap();
    directory.assert_command("eval --out out", 2, &["SYNTH-errors.jsonl", "modified"]);
    assert_eq!(directory.read_text("out/SYNTH-errors.jsonl"), "notes");
}
