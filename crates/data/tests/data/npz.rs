use baton_data::npz::{Npz, read_npy};

use crate::support::{assert_fails, encode_npy, get_fixture_path, write_npz};

const SHAPE: [Option<usize>; 3] = [None, Some(3), Some(4)];

fn map_indices(value: fn(u8) -> f32) -> Vec<f32> {
    (0..24).map(value).collect()
}

#[test]
fn reads_what_numpy_writes() {
    for file in ["stored.npz", "deflated.npz"] {
        let npz = Npz::open(get_fixture_path(file)).unwrap();
        for name in "f2 f4 f8 i1 i2 i4 i8 u1 u2 u4 u8 fortran big_endian".split(' ') {
            let array = npz.read_floats(name, &SHAPE).unwrap();
            assert_eq!(
                (array.shape, array.values),
                (vec![2, 3, 4], map_indices(f32::from)),
                "{name}"
            );
        }
        assert_eq!(
            npz.read_floats("flags", &SHAPE).unwrap().values,
            map_indices(|n| f32::from(n % 2))
        );
        assert_eq!(
            npz.read_floats("negative", &SHAPE).unwrap().values,
            map_indices(|n| -f32::from(n))
        );
        for name in ["bytes", "unicode"] {
            assert_eq!(npz.read_strings(name).unwrap(), ["a.jpg", "dir/é.png"]);
        }
    }
    assert_eq!(
        read_npy(get_fixture_path("counts.npy"), &SHAPE)
            .unwrap()
            .values,
        map_indices(f32::from)
    );
}

#[test]
fn errors_name_the_file_the_array_and_the_cause() {
    let npz = Npz::open(get_fixture_path("stored.npz")).unwrap();
    assert_fails(
        npz.read_floats("f4", &[None, Some(12)]),
        &["stored.npz", "`f4`", "[2, 3, 4]", "[any, 12]"],
    );
    assert_fails(
        npz.read_floats("absent", &[]),
        &["stored.npz", "`absent`", "fortran"],
    );
    assert_fails(
        npz.read_floats("unicode", &[None]),
        &["`unicode`", "expected real numbers"],
    );
    assert_fails(
        Npz::open(get_fixture_path("photo.png")),
        &["photo.png", "not an npz"],
    );
    assert_fails(
        read_npy(get_fixture_path("absent.npy"), &[]),
        &["absent.npy", "cannot open"],
    );
}

#[test]
fn a_header_with_an_oversized_shape_is_rejected() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("oversized");
    for (dtype, shape, expected_substring) in [
        ("<f4", [3, 1], "only 8 bytes"),
        ("<f4", [1 << 32, 1], "only 8 bytes"),
        ("<f8", [1 << 32, 1], "limit of 16 GiB"),
        ("|u1", [1 << 32, 2], "limit of 16 GiB"),
        ("<f4", [1 << 40, 1 << 40], "limit of 16 GiB"),
    ] {
        write_npz(&path, [("x", encode_npy(dtype, &shape, &[0; 8]))]);
        assert_fails(
            Npz::open(&path).unwrap().read_floats("x", &[None; 2]),
            &[expected_substring],
        );
        std::fs::write(&path, encode_npy(dtype, &shape, &[0; 8])).unwrap();
        assert_fails(read_npy(&path, &[None; 2]), &[expected_substring]);
    }
    write_npz(
        &path,
        [("x", encode_npy("|S70000", &[1], &vec![0; 70_000]))],
    );
    assert_fails(
        Npz::open(&path).unwrap().read_strings("x"),
        &["the limits are"],
    );
    std::fs::write(&path, b"\x93NUMPY\x02\x00\xff\xff\xff\xff").unwrap();
    assert_fails(read_npy(&path, &[]), &["4294967295 bytes"]);
}

#[test]
fn headers_of_python_2_are_read_and_nested_ones_rejected() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |shape: &str| {
        let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}, }}\n");
        let len = (header.len() as u32).to_le_bytes();
        let bytes = [b"\x93NUMPY\x02\x00", &len[..], header.as_bytes(), &[7, 8]];
        std::fs::write(&file, bytes.concat()).unwrap();
        read_npy(&file, &[Some(1), Some(2)])
    };
    assert_eq!(read("(1L, 2L)").unwrap().values, [7.0, 8.0]);
    assert_fails(read(&"{".repeat(100)), &["header is corrupt"]);
}

#[test]
fn a_truncated_archive_is_reported_as_truncated() {
    let (file, original_bytes) = (
        tempfile::NamedTempFile::new().unwrap(),
        std::fs::read(get_fixture_path("stored.npz")).unwrap(),
    );
    for len in (0..original_bytes.len()).step_by(97) {
        std::fs::write(&file, &original_bytes[..len]).unwrap();
        assert_fails(Npz::open(&file), &[&format!("({len} bytes) is truncated")]);
    }
}

#[test]
fn a_corrupt_archive_never_gives_wrong_numbers() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("corrupt.npz");
    for file in ["stored.npz", "deflated.npz"] {
        let original_bytes = std::fs::read(get_fixture_path(file)).unwrap();
        let mut rejected_count = 0;
        for offset in 0..400 {
            let mut bytes = original_bytes.clone();
            bytes[offset] ^= 0x10;
            std::fs::write(&path, bytes).unwrap();
            match Npz::open(&path).and_then(|npz| npz.read_floats("fortran", &SHAPE)) {
                Ok(array) => assert_eq!(array.values, map_indices(f32::from), "{file} at {offset}"),
                Err(_) => rejected_count += 1,
            }
        }
        assert!(rejected_count > 100);
    }
}
