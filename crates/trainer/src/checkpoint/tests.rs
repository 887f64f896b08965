use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Result, bail, ensure};
use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::manifest::{CorruptCheckpointError, Manifest};
use super::*;
use crate::disk;

fn open_run(root: &TempDir, resume: bool) -> Result<Run> {
    let root = root.path();
    Run::open(root.join("saves"), root.join("logs"), "run", resume)
}

fn create_snapshot(step: u64, score: Option<f64>) -> Snapshot {
    let model: FileSerializer = Box::new(move || Ok(vec![step as u8; 300]));
    Snapshot {
        step,
        score: score.map(|value| Score {
            value,
            basis: "a".into(),
        }),
        retention_flags: RetentionFlags::default(),
        state: json!({"rate": 0.1 + 0.2}),
        files: vec![("model".into(), model)],
    }
}

fn save_steps(run: &Run, keep_count: Option<usize>, steps: &[(u64, Option<f64>)]) {
    let mut writer = CheckpointWriter::new(run, keep_count);
    for &(step, score) in steps {
        writer.save(create_snapshot(step, score)).unwrap();
    }
    writer.finish().unwrap();
}

fn create_run_with_two_steps() -> (TempDir, Run) {
    let root = tempdir().unwrap();
    let run = open_run(&root, true).unwrap();
    save_steps(&run, None, &[(1, Some(2.0)), (2, Some(1.0))]);
    (root, run)
}

fn get_checkpoint_path(run: &Run, step: u64) -> PathBuf {
    run.checkpoint_directory()
        .join(directories::format_step_name(step))
}

/// The run's entries other than the lock, without the steps' zero padding.
fn list_entries(run: &Run) -> String {
    let mut names = disk::list_names(run.checkpoint_directory()).unwrap();
    names.retain(|name| !lock::is_lock_file(name));
    names.join(" ").replace("0000000", "")
}

fn read_best_step(run: &Run) -> u64 {
    let link = run.checkpoint_directory().join("best");
    Checkpoint::load(link).unwrap().step
}

fn format_error<T: std::fmt::Debug>(result: Result<T>) -> String {
    format!("{:#}", result.unwrap_err())
}

#[test]
fn background_save_round_trips() {
    let root = tempdir().unwrap();
    let run = open_run(&root, true).unwrap();
    assert!(run.load_latest().unwrap().is_none());
    let (sender, receiver) = mpsc::channel();
    let late: FileSerializer = Box::new(move || Ok(receiver.recv()?));
    let mut blocked_snapshot = create_snapshot(7, None);
    blocked_snapshot.files.push(("late".into(), late));
    let mut writer = CheckpointWriter::new(&run, None);
    writer.save(blocked_snapshot).unwrap();
    assert_eq!(writer.max_save_duration(), None);
    sender.send(vec![1, 2]).unwrap();
    writer.wait().unwrap();
    assert!(writer.max_save_duration().is_some());

    let checkpoint = run.load_latest().unwrap().unwrap();
    assert_eq!(checkpoint.step, 7);
    assert_eq!(checkpoint.state, json!({"rate": 0.1 + 0.2}));
    assert_eq!(checkpoint.file("late").unwrap(), [1, 2]);
    assert!(format_error(checkpoint.file("other")).contains("has no other"));
}

#[test]
fn every_bit_flip_and_truncation_of_the_manifest_is_detected() {
    let (_root, run) = create_run_with_two_steps();
    let bytes = fs::read(get_checkpoint_path(&run, 2).join("state.json")).unwrap();
    let is_corrupt = |bytes: &[u8]| {
        Manifest::decode(bytes, Path::new("state.json"))
            .is_err_and(|error| error.is::<CorruptCheckpointError>())
    };
    assert!(!is_corrupt(&bytes));
    for bit in 0..bytes.len() * 8 {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(
            is_corrupt(&flipped) && is_corrupt(&bytes[..bit / 8]),
            "{bit}"
        );
    }
}

#[test]
fn corrupt_checkpoint_is_skipped_and_quarantined() {
    let (_root, run) = create_run_with_two_steps();
    let mut rng = fastrand::Rng::with_seed(1);
    for iteration in 0..12 {
        let file = ["model", "state.json"][iteration % 2];
        let path = get_checkpoint_path(&run, 2).join(file);
        let mut bytes = fs::read(&path).unwrap();
        let offset = rng.usize(..bytes.len());
        bytes[offset] ^= 1 << rng.u8(..8);
        match iteration % 3 {
            0 => fs::write(&path, &bytes).unwrap(),
            1 => fs::write(&path, &bytes[..offset]).unwrap(),
            _ => fs::remove_file(&path).unwrap(),
        }
        let checkpoint = run.load_latest().unwrap().unwrap();
        assert_eq!(checkpoint.file("model").unwrap(), [1; 300]);
        assert!(matches!(&checkpoint.skipped[..], [only] if only.contains(file)));
        assert_eq!(
            list_entries(&run).matches("damaged-step-2").count(),
            iteration + 1
        );
        assert_eq!(read_best_step(&run), 1);
        save_steps(&run, Some(2), &[(2, Some(1.0))]);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn ranks_that_see_the_same_files_all_open_the_valid_checkpoint() {
    let (root, run) = create_run_with_two_steps();
    fs::write(get_checkpoint_path(&run, 2).join("model"), [9; 300]).unwrap();
    let (name, timeout) = (
        root.path().to_str().unwrap(),
        std::time::Duration::from_secs(120),
    );
    let join_group = |rank| baton_collective::SharedMemory::join(name, rank, 3, timeout).unwrap();
    std::thread::scope(|scope| {
        let peers = [1, 2].map(|rank| scope.spawn(move || serve_load_requests(&join_group(rank))));
        let group = join_group(0);
        let mut loader = ParallelLoader::new(&group);
        let checkpoint = run.load_latest_with(|directory| loader.load(directory));
        assert!(loader.finish().unwrap());
        assert_eq!(checkpoint.unwrap().unwrap().skipped.len(), 1);
        for peer in peers {
            let checkpoint = peer.join().unwrap().unwrap().unwrap();
            assert_eq!(checkpoint.file("model").unwrap(), [1; 300]);
        }
    });
}

#[test]
fn run_without_valid_checkpoint_never_restarts_from_zero() {
    let (root, run) = create_run_with_two_steps();
    for step in [1, 2] {
        fs::write(get_checkpoint_path(&run, step).join("model"), "").unwrap();
    }
    let first = format_error(run.load_latest());
    assert_eq!(first.matches("model has 0 bytes instead of 300").count(), 2);
    drop(run);
    assert_eq!(
        format_error(open_run(&root, true).unwrap().load_latest()),
        first
    );
}

#[test]
fn read_error_or_newer_format_is_not_corruption() {
    let (_root, run) = create_run_with_two_steps();
    let newest = get_checkpoint_path(&run, 2);
    // Unlike a lack of permission, this stops root too.
    fs::remove_file(newest.join("model")).unwrap();
    fs::create_dir(newest.join("model")).unwrap();
    assert!(format_error(run.load_latest()).contains("step-00000002/model: Is a directory"));

    let mut manifest = Manifest::read(&newest).unwrap();
    manifest.format_version = 99;
    fs::write(newest.join("state.json"), manifest.encode().unwrap()).unwrap();
    assert!(format_error(run.load_latest()).contains("format version 99"));
    assert_eq!(list_entries(&run), "best step-1 step-2");
}

#[test]
fn failed_save_is_reported_once_and_leaves_no_temporary_files() {
    let (_root, run) = create_run_with_two_steps();
    let failures: [(&str, FileSerializer, &str); 4] = [
        ("extra", Box::new(|| bail!("no memory")), "no memory"),
        ("extra", Box::new(|| panic!("on purpose")), "panicked"),
        ("../extra", Box::new(|| Ok(vec![])), "plain file name"),
        ("state.json", Box::new(|| Ok(vec![])), "two files"),
    ];
    let mut writer = CheckpointWriter::new(&run, Some(1));
    for (name, serialize, cause) in failures {
        let mut failing = create_snapshot(3, None);
        failing.files.push((name.into(), serialize));
        writer.save(failing).unwrap();
        assert!(format_error(writer.wait()).contains(cause));
        assert_eq!(list_entries(&run), "best step-1 step-2");
    }
    let mut failing = create_snapshot(3, None);
    failing.files[0].1 = Box::new(|| bail!("no memory"));
    writer.save(failing).unwrap();
    assert!(format_error(writer.save(create_snapshot(4, None))).contains("cannot save step 3"));
    writer.finish().unwrap();
    assert_eq!(list_entries(&run), "best step-2 step-4");
}

#[test]
fn kill_during_replacement_leaves_one_valid_checkpoint() {
    for renames_before_kill in 0..=2 {
        let (root, run) = create_run_with_two_steps();
        let (_other_root, other) = create_run_with_two_steps();
        let mut later = create_snapshot(2, None);
        later.state = json!("later");
        CheckpointWriter::new(&other, None).save(later).unwrap();
        let staged = run.checkpoint_directory().join(".tmp-staged");
        fs::rename(get_checkpoint_path(&other, 2), &staged).unwrap();

        let mut rename_count = 0;
        let outcome = directories::publish(run.checkpoint_directory(), &staged, 2, |from, to| {
            rename_count += 1;
            ensure!(rename_count <= renames_before_kill, "killed");
            disk::rename(from, to)
        });
        drop(run);
        let run = open_run(&root, true).unwrap();
        let checkpoint = run.load_latest().unwrap().unwrap();
        assert_eq!(checkpoint.step, 2);
        assert_eq!(checkpoint.state == "later", outcome.is_ok());
        assert_eq!(list_entries(&run), "best step-1 step-2");
    }
}

#[test]
fn pruning_keeps_the_newest_and_the_best_across_resumes() {
    let (root, run) = create_run_with_two_steps();
    save_steps(&run, Some(2), &[(2, None), (3, None), (4, None)]);
    assert_eq!(list_entries(&run), "best step-2 step-3 step-4");
    // Simulates a kill during pruning.
    directories::mark_for_deletion(
        run.checkpoint_directory(),
        &directories::format_step_name(3),
    )
    .unwrap();
    drop(run);

    let run = open_run(&root, true).unwrap();
    assert_eq!(list_entries(&run), "best step-2 step-4");
    save_steps(&run, Some(2), &[(5, Some(1.0)), (6, Some(3.0))]);
    assert_eq!(list_entries(&run), "best step-2 step-5 step-6");
    assert_eq!(read_best_step(&run), 2);
    save_steps(&run, Some(1), &[(7, Some(-1.0)), (8, None)]);
    assert_eq!(list_entries(&run), "best step-7 step-8");
    assert_eq!(read_best_step(&run), 7);
}

/// Saves the steps from 3 on, each with its flags and score.
fn save_with_flags(
    run: &Run,
    keep_count: Option<usize>,
    steps: &[(RetentionFlags, Option<(f64, &str)>)],
) -> CheckpointWriter {
    let mut writer = CheckpointWriter::new(run, keep_count);
    for (step, &(retention_flags, score)) in (3..).zip(steps) {
        let score = score.map(|(value, basis)| Score {
            value,
            basis: basis.into(),
        });
        writer
            .save(Snapshot {
                retention_flags,
                score,
                ..create_snapshot(step, None)
            })
            .unwrap();
    }
    writer.wait().unwrap();
    writer
}

#[test]
fn scores_compete_only_within_their_basis() {
    let (_root, run) = create_run_with_two_steps();
    let scores = [(7.0, "b"), (5.0, "b"), (6.0, "b"), (8.0, "b")];
    save_with_flags(
        &run,
        Some(1),
        &scores.map(|score| (RetentionFlags::default(), Some(score))),
    )
    .finish()
    .unwrap();
    assert_eq!(list_entries(&run), "best step-2 step-4 step-6");
    assert_eq!(
        (
            read_best_step(&run),
            find_best(run.checkpoint_directory()).unwrap()
        ),
        (4, Some(4))
    );
}

#[test]
fn automatic_checkpoints_do_not_displace_requested_ones() {
    let automatic = RetentionFlags {
        is_automatic: true,
        is_diverged: false,
    };
    for keep_count in [Some(2), None] {
        let (_root, run) = create_run_with_two_steps();
        let scores = [Some((0.5, "a")), None, None, None];
        let mut writer = save_with_flags(&run, keep_count, &scores.map(|score| (automatic, score)));
        assert_eq!(
            list_entries(&run),
            "best step-1 step-2 step-3 step-5 step-6"
        );
        writer.finish().unwrap();
        assert_eq!(list_entries(&run), "best step-1 step-2 step-3 step-6");
    }
}

#[test]
fn diverged_checkpoints_do_not_displace_finite_ones() {
    let (_root, run) = create_run_with_two_steps();
    let steps = [false, false, true, true, true].map(|is_diverged| {
        (
            RetentionFlags {
                is_automatic: false,
                is_diverged,
            },
            None,
        )
    });
    save_with_flags(&run, Some(1), &steps).finish().unwrap();
    assert_eq!(list_entries(&run), "best step-2 step-3 step-4 step-7");
}

#[test]
fn pruning_keeps_a_users_files() {
    let (_root, run) = create_run_with_two_steps();
    fs::write(get_checkpoint_path(&run, 1).join("notes.txt"), "mine").unwrap();
    save_steps(&run, Some(1), &[(3, None)]);
    assert_eq!(list_entries(&run), "best files-of-step-1 step-2 step-3");
    let user_directory = run.checkpoint_directory().join("files-of-step-00000001");
    assert_eq!(disk::list_names(&user_directory).unwrap(), ["notes.txt"]);
}

#[test]
fn locked_run_is_rejected_and_its_holder_is_named() {
    let (root, run) = create_run_with_two_steps();
    assert!(format_error(open_run(&root, true)).contains(&lock::describe_process(None)));
    assert!(lock::describe_process(Some("41".into())).ends_with("(Slurm job 41)"));
    let same_logs = Run::open(root.path().join("b"), root.path().join("logs"), "run", true);
    assert!(format_error(same_logs).contains("in use"));
    drop(run);
    assert_eq!(open_run(&root, true).unwrap().name(), "run");
}

#[test]
fn existing_runs_are_unchanged_without_resume() {
    let (root, first) = create_run_with_two_steps();
    fs::create_dir_all(root.path().join("logs/run-2")).unwrap();
    fs::write(root.path().join("logs/run-2/metrics.jsonl"), "").unwrap();
    let third = open_run(&root, false).unwrap();
    assert_eq!(third.name(), "run-3");
    assert!(third.load_latest().unwrap().is_none());
    assert_eq!(open_run(&root, false).unwrap().name(), "run-4");
    assert_eq!(list_entries(&first), "best step-1 step-2");
}

#[test]
fn directories_may_coincide_and_invalid_paths_are_reported() {
    let root = tempdir().unwrap();
    let root = root.path();
    let run = Run::open(root, root.join("."), "sweep/a", true).unwrap();
    assert_eq!(run.checkpoint_directory(), run.summary_directory());
    for name in ["", ".", "../a"] {
        assert!(format_error(Run::open(root, root, name, true)).contains("run name"));
    }
    fs::write(root.join("file"), "").unwrap();
    assert!(format_error(Run::open(root, root.join("file"), "b", true)).contains("file/b"));
}
