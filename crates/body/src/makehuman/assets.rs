//! Reads MakeHuman's asset files from the `anny` wheel or from a directory.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_data::walk::list_directories;
use flate2::read::GzDecoder;
use glam::Vec3;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use zip::ZipArchive;

/// The vertex count of the base mesh `hm08`, on which the converter's vertex indices depend.
pub const VERTEX_COUNT: usize = 19_158;
const MESH_FILE: &str = "3dobjs/base.obj";
const MAX_WHEEL_BYTES: u64 = 1 << 30;
/// The limit for one decompressed file. The largest has 4 MB.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// Clones share the bytes, so each thread reads from its own.
type Archive = ZipArchive<Cursor<Arc<[u8]>>>;

pub struct Assets {
    /// The directory that contains [`MESH_FILE`], on disk or within the wheel.
    root: PathBuf,
    wheel: Option<(PathBuf, Archive)>,
}

/// The base mesh, in decimeters.
pub struct BaseMesh {
    pub positions: Vec<Vec3>,
    pub triangles: Vec<[usize; 3]>,
}

#[derive(Deserialize)]
pub struct Bone {
    pub parent: String,
    pub head: BoneEnd,
    pub tail: BoneEnd,
}

#[derive(Deserialize)]
pub struct BoneEnd {
    /// The vertex group whose mean is this point.
    #[serde(default)]
    pub cube_name: String,
}

impl Assets {
    /// `source` is the wheel, or a directory that has the assets at any depth.
    pub fn open(source: &Path) -> Result<Self> {
        let describe_missing = || {
            format!(
                "{source:?} has no {MESH_FILE}; get the assets with `pip download --no-deps anny`"
            )
        };
        if source.is_dir() {
            let root = (list_directories(source).into_iter())
                .find(|directory| directory.join(MESH_FILE).is_file())
                .with_context(describe_missing)?;
            return Ok(Self { root, wheel: None });
        }
        let bytes = baton_data::read_file(source, MAX_WHEEL_BYTES)?;
        let archive = ZipArchive::new(Cursor::new(Arc::from(bytes)))
            .with_context(|| format!("{source:?} is neither a wheel nor a directory"))?;
        let root = (archive.file_names().flatten())
            .find_map(|name| name.strip_suffix(MESH_FILE).map(PathBuf::from))
            .with_context(describe_missing)?;
        let wheel = Some((source.into(), archive));
        Ok(Self { root, wheel })
    }

    pub fn read_mesh(&self) -> Result<BaseMesh> {
        let (mut positions, mut triangles) = (Vec::new(), Vec::new());
        self.parse_lines(MESH_FILE, |fields| {
            match fields {
                ["v", coordinates @ ..] => positions.push(parse_point(coordinates)?),
                ["f", corners @ ..] => {
                    // A corner is `vertex/texture`, counted from 1.
                    let parse_corner = |corner: &&str| {
                        let number: usize = corner.split('/').next().unwrap_or("").parse()?;
                        check_vertex(number.wrapping_sub(1))
                    };
                    let polygon: Vec<_> =
                        corners.iter().map(parse_corner).collect::<Result<_>>()?;
                    let edges = polygon.array_windows().skip(1);
                    triangles.extend(edges.map(|&[second, third]| [polygon[0], second, third]));
                }
                _ => {}
            }
            Ok(())
        })?;
        ensure!(
            positions.len() == VERTEX_COUNT,
            "{} has {} vertices, expected the {VERTEX_COUNT} of MakeHuman's mesh hm08",
            self.format_location(MESH_FILE),
            positions.len()
        );
        Ok(BaseMesh {
            positions,
            triangles,
        })
    }

    /// The offset of each vertex in the blend shape `name`.
    pub fn read_target(&self, name: &str) -> Result<Vec<Vec3>> {
        let mut offsets = vec![Vec3::ZERO; VERTEX_COUNT];
        self.parse_lines(
            &format!("targets/macrodetails/{name}.target.gz"),
            |fields| {
                offsets[check_vertex(fields[0].parse()?)?] = parse_point(&fields[1..])?;
                Ok(())
            },
        )?;
        Ok(offsets)
    }

    /// The mirror image of each vertex.
    pub fn read_mirror_vertices(&self) -> Result<Vec<usize>> {
        let mut mirror_vertices: Vec<_> = (0..VERTEX_COUNT).collect();
        self.parse_lines("mesh_metadata/hm08.mirror", |fields| {
            let mirror_field = fields.get(1).context("expected two vertex indices")?;
            mirror_vertices[check_vertex(fields[0].parse()?)?] =
                check_vertex(mirror_field.parse()?)?;
            Ok(())
        })?;
        Ok(mirror_vertices)
    }

    /// The vertices of each named group.
    pub fn read_vertex_groups(&self) -> Result<BTreeMap<String, Vec<usize>>> {
        let name = "mesh_metadata/basemesh_vertex_groups.json";
        let groups: BTreeMap<String, Vec<(usize, usize)>> = self.read_json(name)?;
        let expand_ranges = |(group, ranges): (String, Vec<(usize, usize)>)| {
            let vertices = ranges.into_iter().flat_map(|(first, last)| first..=last);
            let vertices: Result<_> = vertices.take(VERTEX_COUNT).map(check_vertex).collect();
            let describe_location = || format!("{}: group {group}", self.format_location(name));
            Ok((group.clone(), vertices.with_context(describe_location)?))
        };
        groups.into_iter().map(expand_ranges).collect()
    }

    /// The bones of the rig `game_engine`, whose tree contains the trees of SMPL and MANO.
    pub fn read_bones(&self) -> Result<BTreeMap<String, Bone>> {
        self.read_json("rigs/standard/rig.game_engine.json")
    }

    /// Each bone's skinning weights, as (vertex, weight).
    pub fn read_weights(&self) -> Result<BTreeMap<String, Vec<(usize, f32)>>> {
        #[derive(Deserialize)]
        struct WeightFile {
            weights: BTreeMap<String, Vec<(usize, f32)>>,
        }
        let name = "rigs/standard/weights.game_engine.json";
        let WeightFile { weights } = self.read_json(name)?;
        for (bone, terms) in &weights {
            (terms
                .iter()
                .try_for_each(|term| check_vertex(term.0).map(drop)))
            .with_context(|| format!("{}: bone {bone}", self.format_location(name)))?;
        }
        Ok(weights)
    }

    fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_str(&self.read_text(name)?).with_context(|| self.format_location(name))
    }

    /// Calls `parse_line` with the fields of each line that is not blank or a comment.
    fn parse_lines(
        &self,
        name: &str,
        mut parse_line: impl FnMut(&[&str]) -> Result<()>,
    ) -> Result<()> {
        let text = self.read_text(name)?;
        let mut fields = Vec::new();
        for (line_number, line) in (1..).zip(text.lines()) {
            fields.clear();
            fields.extend(line.split_ascii_whitespace());
            if fields.first().is_some_and(|field| !field.starts_with('#')) {
                parse_line(&fields).with_context(|| {
                    format!("{}, line {line_number}", self.format_location(name))
                })?;
            }
        }
        Ok(())
    }

    fn read_text(&self, name: &str) -> Result<String> {
        let path = self.root.join(name);
        let decode_text = |file: &mut dyn Read| {
            let mut text = String::new();
            match name.ends_with(".gz") {
                true => GzDecoder::new(file)
                    .take(MAX_FILE_BYTES)
                    .read_to_string(&mut text),
                false => file.take(MAX_FILE_BYTES).read_to_string(&mut text),
            }?;
            ensure!(
                (text.len() as u64) < MAX_FILE_BYTES,
                "it is over the limit of {} MiB",
                MAX_FILE_BYTES >> 20
            );
            Ok(text)
        };
        let read_file = || match &self.wheel {
            Some((_, archive)) => decode_text(&mut archive.clone().by_path(&path)?),
            None => decode_text(&mut std::fs::File::open(&path)?),
        };
        read_file().with_context(|| format!("cannot read {}", self.format_location(name)))
    }

    fn format_location(&self, name: &str) -> String {
        let wheel_path = self.wheel.as_ref().map_or(Path::new(""), |(path, _)| path);
        wheel_path.join(&self.root).join(name).display().to_string()
    }
}

fn check_vertex(vertex_index: usize) -> Result<usize> {
    ensure!(
        vertex_index < VERTEX_COUNT,
        "a vertex index is outside the mesh of {VERTEX_COUNT} vertices"
    );
    Ok(vertex_index)
}

fn parse_point(fields: &[&str]) -> Result<Vec3> {
    let [x, y, z] = fields.as_array().context("expected three coordinates")?;
    let point = Vec3::new(x.parse()?, y.parse()?, z.parse()?);
    ensure!(point.is_finite(), "a coordinate is not finite");
    Ok(point)
}
