//! An npz dataset whose arrays a test can modify.

use std::sync::Arc;

use baton_body::export::{NpzWriter, write_dataset};
use baton_body::{Body, Synthetic};
use baton_config::Split;
use baton_people::BUILTIN_BETAS_MARKER;

use crate::run_files::list_file_names;
use crate::test_directory::TestDirectory;

pub const ROW_COUNT: usize = 10;

/// The override that selects the files of [`write_files`] as the only training dataset.
pub const TRAIN_ON_FILES: &str = r#"DATASETS.TRAIN={"FILES":{"TYPE":"ImageDataset","DATASET_FILE":"people.npz","IMG_DIR":"images"}}"#;

/// An array's name, shape and values.
pub type NamedArray = (&'static str, Vec<usize>, Vec<f32>);

/// Writes `images/` and `people.npz`, after applying `edit` to the arrays `center`, `scale`,
/// `betas` and `has_betas`, in that order. The first array determines the row count.
pub fn write_files(directory: &TestDirectory, edit: impl FnOnce(&mut Vec<NamedArray>)) {
    let source = Synthetic::new(Arc::new(Body::builtin()), Split::Train, 0, ROW_COUNT, 20.0);
    write_dataset(&source, 32, &directory.get_path(""), "people", "png").unwrap();
    let mut arrays = vec![
        ("center", vec![ROW_COUNT, 2], vec![20.0; ROW_COUNT * 2]),
        ("scale", vec![ROW_COUNT], vec![32.0; ROW_COUNT]),
        ("betas", vec![ROW_COUNT, 10], vec![0.5; ROW_COUNT * 10]),
        ("has_betas", vec![ROW_COUNT], vec![1.0; ROW_COUNT]),
    ];
    edit(&mut arrays);
    let mut file = NpzWriter::create(&directory.get_path("people.npz")).unwrap();
    let row_count = arrays[0].1[0];
    file.write_strings(
        "imgname",
        &list_file_names(&directory.get_path("images"))[..row_count],
    )
    .unwrap();
    for (name, shape, values) in arrays {
        file.write_array(name, &shape, values).unwrap();
    }
    file.write_array(BUILTIN_BETAS_MARKER, &[], [1u8]).unwrap();
    file.finish().unwrap();
}
