use std::fs;

use baton_models::Linear;
use baton_onnx::Model;

use crate::{export_graph, read_graph, record_model};

fn record_mlp() -> Model {
    let model = record_model(
        |mut builder| {
            [(3072, 300), (300, 7)].map(|(from, to)| Linear::new(builder.at(to), from, to))
        },
        |[first, second], pass, x| second.forward(pass, first.forward(pass, x.flatten(1, 3))),
    );
    model.unwrap()
}

#[test]
fn model_over_the_size_limit_stores_large_tensors_externally() {
    let (model, directory) = (record_mlp(), tempfile::tempdir().unwrap());
    let (weights, path) = (
        model.layout().create_initial_parameters(0),
        directory.path().join("new/m.onnx"),
    );
    let write_model = |limit| model.write(&weights, Vec::new(), &path, limit).unwrap();
    write_model(usize::MAX);
    let len = fs::read(&path).unwrap().len();
    assert_eq!(write_model(len), None);
    assert_eq!(
        write_model(len - 1),
        Some(directory.path().join("new/m.onnx.data"))
    );
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 2);

    let mut external_names = Vec::new();
    for (external, inline) in read_graph(&path)
        .initializer
        .iter()
        .zip(export_graph(&model).initializer)
    {
        let [file, offset, len] = &external.external_data[..] else {
            assert_eq!(external.raw_data, inline.raw_data);
            continue;
        };
        let [offset, len] = [offset, len].map(|field| field.value.parse::<usize>().unwrap());
        let bytes = fs::read(path.with_file_name(&file.value)).unwrap();
        assert!(offset % 4096 == 0 && bytes[offset..][..len] == inline.raw_data);
        external_names.push(inline.name);
    }
    external_names.sort();
    assert_eq!(external_names, ["300.bias", "300.weight", "7.weight"]);
}

#[test]
fn unwritable_path_is_reported_and_leaves_no_file() {
    let (model, directory) = (record_mlp(), tempfile::tempdir().unwrap());
    fs::write(directory.path().join("file"), "").unwrap();
    for path in [
        directory.path().into(),
        directory.path().join("file/m.onnx"),
    ] {
        let result = model.write(
            &model.layout().create_zeroed_parameters(),
            Vec::new(),
            &path,
            0,
        );
        let message = result.unwrap_err().to_string();
        assert_eq!(message, format!("cannot write {}", path.display()));
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
}
