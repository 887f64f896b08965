//! Writes meshes as Wavefront OBJ files. With the standard formatter, this would take a seventh of
//! `predict`'s time.

use super::{PredictedSubject, convert_to_y_up};

/// Returns one file per mesh, with y up and z toward the viewer, as in upstream's files.
pub fn format_meshes(subjects: &[PredictedSubject], faces: &[[u32; 3]]) -> Vec<Vec<u8>> {
    let faces = format_lines('f', faces.iter().copied(), |text, index| {
        text.push_str(itoa::Buffer::new().format(index + 1));
    });
    let format_mesh = |subject: &PredictedSubject| {
        let rotated = subject
            .iter_vertices()
            .map(|vertex| convert_to_y_up(vertex).to_array());
        let vertices = format_lines('v', rotated, |text, meters| {
            text.push_str(zmij::Buffer::new().format(meters));
        });
        (vertices + &faces).into()
    };
    subjects.iter().map(format_mesh).collect()
}

fn format_lines<T>(
    prefix: char,
    rows: impl Iterator<Item = [T; 3]>,
    write_value: impl Fn(&mut String, T),
) -> String {
    let mut text = String::new();
    for row in rows {
        text.push(prefix);
        for value in row {
            text.push(' ');
            write_value(&mut text, value);
        }
        text.push('\n');
    }
    text
}
