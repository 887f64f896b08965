//! The formats that Python, NumPy, SciPy, chumpy and PyTorch write.

use anyhow::Result;
use baton_pickle::{Pickle, Value, is_checkpoint};

use crate::{assert_fails, read_fixture};

/// Checks that `dict` has `count` arrays of `shape`, each counting up from 0.
fn assert_ramps(dict: Value, count: usize, shape: &[usize]) -> Result<()> {
    assert_eq!(dict.entries()?.count(), count);
    for (name, value) in dict.entries()? {
        let (name, array) = (name.as_str().unwrap(), value.to_array()?);
        let ramp = 0..array.len() as u8;
        assert_eq!(array.shape(), shape, "{name}");
        assert!(
            array
                .to_f32_vec()
                .into_iter()
                .eq(ramp.clone().map(f32::from)),
            "{name}"
        );
        assert!(
            array.to_i64_vec()?.into_iter().eq(ramp.map(i64::from)),
            "{name}"
        );
    }
    Ok(())
}

fn read_numbers(list: Value) -> Result<Vec<f64>> {
    list.items()?.map(Value::to_f64).collect()
}

fn assert_ordered(root: Value) -> Result<()> {
    let ordered = root.get_required("ordered")?;
    assert!(
        ordered
            .entries()?
            .map(|(key, _)| key.as_str().unwrap())
            .eq(["b", "a"])
    );
    assert_eq!(ordered.get_required("a")?.to_f64()?, 2.0);
    Ok(())
}

#[test]
fn reads_python_3_pickles_of_every_protocol() -> Result<()> {
    for protocol in 0..=5 {
        let bytes = read_fixture(&format!("protocol{protocol}.pkl"));
        assert!(!is_checkpoint(&bytes));
        let pickle = Pickle::parse(&bytes)?;
        let root = pickle.root();
        assert_ramps(root.get_required("ramps")?, 20, &[2, 3, 4])?;
        assert_ramps(root.get_required("matrices")?, 4, &[2, 3])?;
        assert_ordered(root)?;
        assert_eq!(read_numbers(root.get_required("ones")?)?, [1.0; 8]);
        let power_of_two = |power| 2_f64.powi(power);
        assert_eq!(
            read_numbers(root.get_required("numbers")?)?,
            [
                -1.0,
                255.0,
                65535.0,
                -power_of_two(31),
                power_of_two(40),
                -power_of_two(40),
                power_of_two(70),
                -0.25
            ]
        );
        assert_eq!(read_numbers(root.get_required("set")?)?, [7.0]);
        assert_eq!(root.get_required("empty")?.to_array()?.shape(), [0, 3]);
        assert_eq!(root.get_required("text")?.as_str(), Some("é\\u\n€𝄞"));
        assert_eq!(
            root.get_required("wrapped")?
                .get_required("reprojection_loss")?
                .to_f64()?,
            2.5
        );
        assert_eq!(
            root.get_required("namespace")?
                .get_required("lr")?
                .to_f64()?,
            0.5
        );
        assert_fails(
            root.get_required("trap")?.to_array(),
            "an object of `posix.mkdir`",
        );
        assert_fails(root.get_required("cycle")?.to_array(), "32 levels");
        assert_fails(root.get_required("strings")?.to_array(), "dtype `U1`");
        assert_fails(root.get_required("missing"), "a dict without `missing`");
    }
    assert!(!std::path::Path::new("unpickled").exists());
    Ok(())
}

#[test]
fn reads_python_2_pickles_with_chumpy() -> Result<()> {
    let text = read_fixture("python2_protocol0.pkl");
    let crlf_text = String::from_utf8(text.clone())?.replace('\n', "\r\n");
    for bytes in [
        text,
        crlf_text.into(),
        read_fixture("python2_protocol2.pkl"),
    ] {
        let pickle = Pickle::parse(&bytes)?;
        let root = pickle.root();
        assert_ramps(root.get_required("ramps")?, 4, &[2, 3, 4])?;
        assert_ramps(root.get_required("matrices")?, 2, &[2, 3])?;
        assert_ordered(root)?;
        assert_eq!(
            root.get_required("parents")?.to_array()?.to_i64_vec()?,
            [4_294_967_295, 0]
        );
        assert!(
            root.get_required("bytes")?
                .to_array()?
                .to_i64_vec()?
                .into_iter()
                .eq(0..256)
        );
    }
    Ok(())
}

#[test]
fn reads_zip_and_legacy_checkpoints() -> Result<()> {
    for name in ["zip.pt", "legacy.pt"] {
        let bytes = read_fixture(name);
        let pickle = Pickle::parse_checkpoint(&bytes)?;
        let root = pickle.root();
        assert_ramps(root.get_required("state_dict")?, 14, &[2, 3, 4])?;
        assert!(
            root.get_required("state_dict")?
                .entries()?
                .all(|(_, value)| value.is_tensor())
        );
        assert_eq!(
            root.get_required("same_storage")?.to_array()?.to_f32_vec(),
            [-24.0, -23.0]
        );
        assert_eq!(
            root.get_required("broadcast")?.to_array()?.to_f32_vec(),
            [1.0, 0.0, 1.0, 0.0]
        );
        assert_eq!(root.get_required("scalar")?.to_f64()?, 3.0);
        assert!(
            !root
                .get_required("hyper_parameters")?
                .get_required("cfg")?
                .is_tensor()
        );
        assert!(Pickle::parse_checkpoint(&bytes[..bytes.len() - 30]).is_err());
    }
    Ok(())
}

#[test]
fn bit_flip_in_a_tensor_fails_the_checksum() -> Result<()> {
    let mut bytes = read_fixture("zip.pt");
    let first = (-24_f32).to_le_bytes();
    let offset = bytes.windows(4).position(|window| window == first).unwrap();
    bytes[offset] ^= 1;
    let pickle = Pickle::parse_checkpoint(&bytes)?;
    assert_fails(
        pickle.root().get_required("same_storage")?.to_array(),
        "corrupt",
    );
    Ok(())
}
